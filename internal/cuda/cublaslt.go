package cuda

import (
	"errors"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// cublasLt adds a bias or a matrix as it writes a product, which saves writing the result twice and reading it once.
type cublasLt struct {
	newProduct, setProduct, freeProduct          dynlib.Func
	newPreference, setPreference, freePreference dynlib.Func
	newLayout, freeLayout, choose, run           dynlib.Func

	plans map[ltShape]*ltPlan
}

// ltShape is all that cuBLASLt chooses a kernel by.
type ltShape struct {
	m, n, k, strideA, strideB, strideC int
	transA, transB                     bool
	factors, result                    kernel.Type
	epilogue                           uint64
	addend                             bool
	alignment                          uint64 // of all the operands, in bytes
}

// ltPlan is the descriptors of Cᵀ = Bᵀ·Aᵀ, and the kernel that the library's heuristic puts first.
// Timing its candidates would make the choice, and so the rounding, differ from run to run.
type ltPlan struct {
	product uintptr
	layouts [3]uintptr // of B, A and C
	choice  [12]uint64 // a cublasLtMatmulHeuristicResult_t
	choices int32
}

// Constants of cublasLt.h.
const (
	ltTransA, ltTransB, ltEpilogue, ltBias = 3, 4, 7, 8
	ltNoEpilogue, ltAddBias                = 1, 4
	ltWorkspace, ltReductions              = 1, 3
	ltAlignmentOfA, ltAlignmentOfD         = 5, 8 // with those of B and C between
	ltReduceInComputeType                  = 2
	ltFullAlignment                        = 256
)

// ltMostPlans bounds the cache, since some products' sizes depend on their data.
const ltMostPlans = 1024

// bindCUBLASLt finds it among what cuBLAS has loaded, or returns nil.
func bindCUBLASLt(lib dynlib.Library) *cublasLt {
	named := func(name string) dynlib.Func { return dynlib.Func{Name: "cublasLt" + name} }
	l := &cublasLt{
		newProduct: named("MatmulDescCreate"), setProduct: named("MatmulDescSetAttribute"), freeProduct: named("MatmulDescDestroy"),
		newPreference: named("MatmulPreferenceCreate"), setPreference: named("MatmulPreferenceSetAttribute"), freePreference: named("MatmulPreferenceDestroy"),
		newLayout: named("MatrixLayoutCreate"), freeLayout: named("MatrixLayoutDestroy"), choose: named("MatmulAlgoGetHeuristic"), run: named("Matmul"),
		plans: map[ltShape]*ltPlan{},
	}
	if lib.Bind(&l.newProduct, &l.setProduct, &l.freeProduct, &l.newPreference, &l.setPreference, &l.freePreference, &l.newLayout, &l.freeLayout, &l.choose, &l.run) != nil {
		return nil
	}
	return l
}

// setAttribute gives a descriptor the low bytes of value.
func (b *cublas) setAttribute(set *dynlib.Func, of, attribute uintptr, value uint64, bytes uintptr) error {
	b.attribute = value
	return blasCall(set, of, attribute, uintptr(unsafe.Pointer(&b.attribute)), bytes)
}

func (b *cublas) describe(p *ltPlan, s ltShape, bias kernel.Buffer) error {
	l := b.lt
	if err := blasCall(&l.newProduct, uintptr(unsafe.Pointer(&p.product)), blasCompute32, blasTypes[kernel.Float32]); err != nil {
		return err
	}
	layout := func(i int, t kernel.Type, rows, columns, stride int, transposed bool) error {
		if transposed {
			rows, columns = columns, rows
		}
		return blasCall(&l.newLayout, uintptr(unsafe.Pointer(&p.layouts[i])), blasTypes[t], uintptr(rows), uintptr(columns), uintptr(stride))
	}
	return errors.Join(
		b.setAttribute(&l.setProduct, p.product, ltTransA, uint64(flag(s.transB)), 4),
		b.setAttribute(&l.setProduct, p.product, ltTransB, uint64(flag(s.transA)), 4),
		b.setAttribute(&l.setProduct, p.product, ltEpilogue, s.epilogue, 4),
		b.setAttribute(&l.setProduct, p.product, ltBias, bias.Device, 8),
		layout(0, s.factors, s.n, s.k, s.strideB, s.transB),
		layout(1, s.factors, s.k, s.m, s.strideA, s.transA),
		layout(2, s.result, s.n, s.m, s.strideC, false),
	)
}

// chooseKernel leaves p without choices if the library has no kernel for it.
func (b *cublas) chooseKernel(p *ltPlan, alignment uint64) error {
	l, preference := b.lt, new(uintptr)
	if err := blasCall(&l.newPreference, uintptr(unsafe.Pointer(preference))); err != nil {
		return err
	}
	err := errors.Join(
		b.setAttribute(&l.setPreference, *preference, ltWorkspace, uint64(b.workspace.Bytes()), 8),
		b.setAttribute(&l.setPreference, *preference, ltReductions, ltReduceInComputeType, 4),
	)
	for operand := uintptr(ltAlignmentOfA); operand <= ltAlignmentOfD; operand++ {
		err = errors.Join(err, b.setAttribute(&l.setPreference, *preference, operand, alignment, 4))
	}
	unsupported := blasCall(&l.choose, b.handle, p.product, p.layouts[0], p.layouts[1], p.layouts[2], p.layouts[2], *preference,
		1, uintptr(unsafe.Pointer(&p.choice)), uintptr(unsafe.Pointer(&p.choices)))
	if unsupported != nil {
		p.choices = 0
	}
	return errors.Join(err, blasCall(&l.freePreference, *preference))
}

func (b *cublas) planFor(s ltShape, bias kernel.Buffer) (*ltPlan, error) {
	l := b.lt
	if p := l.plans[s]; p != nil {
		return p, nil
	}
	if len(l.plans) == ltMostPlans {
		if err := l.dropPlans(); err != nil {
			return nil, err
		}
	}
	p := new(ltPlan)
	err := b.describe(p, s, bias)
	if err == nil {
		err = b.chooseKernel(p, s.alignment)
	}
	if err != nil {
		return nil, errors.Join(err, l.free(p))
	}
	l.plans[s] = p
	return p, nil
}

func (l *cublasLt) free(p *ltPlan) (err error) {
	if p.product != 0 {
		err = blasCall(&l.freeProduct, p.product)
	}
	for _, layout := range p.layouts {
		if layout != 0 {
			err = errors.Join(err, blasCall(&l.freeLayout, layout))
		}
	}
	return err
}

// dropPlans need not wait: a launch keeps nothing of its descriptors.
func (l *cublasLt) dropPlans() (err error) {
	if l == nil {
		return nil
	}
	for _, p := range l.plans {
		err = errors.Join(err, l.free(p))
	}
	clear(l.plans)
	return err
}

// multiplyAndAdd sets C to the product plus its bias and addend, where present. It does nothing unless cuBLASLt has a kernel for that.
func (d *Device) multiplyAndAdd(c kernel.MatMul, addend kernel.Buffer) (done bool, err error) {
	b := d.blas
	s := ltShape{m: c.M, n: c.N, k: c.K, transA: c.TransA, transB: c.TransB, factors: c.A.Type, result: c.C.Type, epilogue: ltNoEpilogue, addend: addend.Present()}
	s.strideA, s.strideB, s.strideC = c.Strides()
	addresses := c.A.Device | c.B.Device | c.C.Device | c.Bias.Device | addend.Device | ltFullAlignment
	s.alignment = addresses & -addresses
	aligned := s.alignment >= vectorBytes && (s.strideA|s.strideB|s.strideC|c.N|c.K)*c.A.Type.Size()%vectorBytes == 0
	if b.lt == nil || c.Batch > 1 || c.C.Type == kernel.Float64 || !aligned || c.Bias.Present() && c.Bias.Type != c.C.Type {
		return false, nil
	}
	if c.Bias.Present() {
		s.epilogue = ltAddBias
	}
	p, err := b.planFor(s, c.Bias)
	if err != nil || p.choices == 0 {
		return false, err
	}
	if err := b.setAttribute(&b.lt.setProduct, p.product, ltBias, c.Bias.Device, 8); err != nil {
		return false, err
	}
	b.setFactors(c.C.Type, addend.Present())
	if !addend.Present() {
		addend = c.C
	}
	return true, blasCall(&b.lt.run, b.handle, p.product, uintptr(unsafe.Pointer(&b.alpha)), uintptr(c.B.Device), p.layouts[0], uintptr(c.A.Device), p.layouts[1],
		uintptr(unsafe.Pointer(&b.beta)), uintptr(addend.Device), p.layouts[2], uintptr(c.C.Device), p.layouts[2],
		uintptr(unsafe.Pointer(&p.choice)), uintptr(b.workspace.Device), uintptr(b.workspace.Bytes()), d.stream)
}
