package cuda

import (
	"errors"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// cublasLt adds a bias as it writes a product, which saves writing the result twice and reading it once.
type cublasLt struct {
	newProduct, setProduct, freeProduct          dynlib.Func
	newPreference, setPreference, freePreference dynlib.Func
	newLayout, freeLayout, choose, run           dynlib.Func

	// What the library reads and writes, on the heap.
	product, preference uintptr
	layouts             [3]uintptr
	attribute           uint64
	choice              [12]uint64
	choices             int32
}

// Constants of cublasLt.h.
const (
	ltTransA, ltTransB, ltEpilogue, ltBias = 3, 4, 7, 8
	ltAddBias                              = 4
	ltWorkspace, ltReductions              = 1, 3
	ltReduceInComputeType                  = 2
	ltAlignment                            = 256 // that it assumes
	ltWorkspaceBytes                       = 8 << 20
)

// bindCUBLASLt finds it among what cuBLAS has loaded, or returns nil.
func bindCUBLASLt(lib dynlib.Library) *cublasLt {
	named := func(name string) dynlib.Func { return dynlib.Func{Name: "cublasLt" + name} }
	l := &cublasLt{
		newProduct: named("MatmulDescCreate"), setProduct: named("MatmulDescSetAttribute"), freeProduct: named("MatmulDescDestroy"),
		newPreference: named("MatmulPreferenceCreate"), setPreference: named("MatmulPreferenceSetAttribute"), freePreference: named("MatmulPreferenceDestroy"),
		newLayout: named("MatrixLayoutCreate"), freeLayout: named("MatrixLayoutDestroy"), choose: named("MatmulAlgoGetHeuristic"), run: named("Matmul"),
	}
	if lib.Bind(&l.newProduct, &l.setProduct, &l.freeProduct, &l.newPreference, &l.setPreference, &l.freePreference, &l.newLayout, &l.freeLayout, &l.choose, &l.run) != nil {
		return nil
	}
	return l
}

// describe sets up Cᵀ = Bᵀ·Aᵀ + bias.
func (l *cublasLt) describe(c kernel.MatMul) error {
	err := errors.Join(
		blasCall(&l.newProduct, uintptr(unsafe.Pointer(&l.product)), blasCompute32, blasTypes[kernel.Float32]),
		blasCall(&l.newPreference, uintptr(unsafe.Pointer(&l.preference))),
	)
	set := func(f *dynlib.Func, of, attribute uintptr, value uint64, bytes uintptr) {
		if l.attribute = value; err == nil {
			err = blasCall(f, of, attribute, uintptr(unsafe.Pointer(&l.attribute)), bytes)
		}
	}
	set(&l.setProduct, l.product, ltTransA, uint64(flag(c.TransB)), 4)
	set(&l.setProduct, l.product, ltTransB, uint64(flag(c.TransA)), 4)
	set(&l.setProduct, l.product, ltEpilogue, ltAddBias, 4)
	set(&l.setProduct, l.product, ltBias, c.Bias.Device, 8)
	set(&l.setPreference, l.preference, ltWorkspace, ltWorkspaceBytes, 8)
	set(&l.setPreference, l.preference, ltReductions, ltReduceInComputeType, 4)
	lda, ldb, ldc := c.Strides()
	for i, m := range []struct {
		rows, columns, stride int
		transposed            bool
	}{{c.N, c.K, ldb, c.TransB}, {c.K, c.M, lda, c.TransA}, {c.N, c.M, ldc, false}} {
		if m.transposed {
			m.rows, m.columns = m.columns, m.rows
		}
		err = errors.Join(err, blasCall(&l.newLayout, uintptr(unsafe.Pointer(&l.layouts[i])), blasTypes[c.C.Type], uintptr(m.rows), uintptr(m.columns), uintptr(m.stride)))
	}
	return err
}

func (l *cublasLt) release() (err error) {
	free := func(f *dynlib.Func, handle *uintptr) {
		if *handle != 0 {
			err, *handle = errors.Join(err, blasCall(f, *handle)), 0
		}
	}
	free(&l.freeProduct, &l.product)
	free(&l.freePreference, &l.preference)
	for i := range l.layouts {
		free(&l.freeLayout, &l.layouts[i])
	}
	return err
}

// multiplyWithBias does nothing unless cuBLASLt has a kernel for c.
func (d *Device) multiplyWithBias(c kernel.MatMul) (done bool, err error) {
	b, l := d.blas, d.blas.lt
	lda, ldb, ldc := c.Strides()
	if l == nil || c.Batch > 1 || !c.C.Type.IsHalf() || c.Bias.Type != c.C.Type ||
		(c.A.Device|c.B.Device|c.C.Device|c.Bias.Device)%ltAlignment != 0 || (lda|ldb|ldc|c.N|c.K)*c.C.Type.Size()%vectorBytes != 0 {
		return false, nil
	}
	defer func() { err = errors.Join(err, l.release()) }()
	work, err := d.workspace(ltWorkspaceBytes)
	if err = errors.Join(err, l.describe(c)); err != nil {
		return false, err
	}
	unsupported := blasCall(&l.choose, b.handle, l.product, l.layouts[0], l.layouts[1], l.layouts[2], l.layouts[2], l.preference,
		1, uintptr(unsafe.Pointer(&l.choice)), uintptr(unsafe.Pointer(&l.choices))) != nil
	if unsupported || l.choices == 0 {
		return false, nil
	}
	return true, blasCall(&l.run, b.handle, l.product, uintptr(unsafe.Pointer(&b.alpha)), uintptr(c.B.Device), l.layouts[0], uintptr(c.A.Device), l.layouts[1],
		uintptr(unsafe.Pointer(&b.beta)), uintptr(c.C.Device), l.layouts[2], uintptr(c.C.Device), l.layouts[2],
		uintptr(unsafe.Pointer(&l.choice)), uintptr(work.Device), ltWorkspaceBytes, d.stream)
}
