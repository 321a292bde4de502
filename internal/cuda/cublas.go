package cuda

import (
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

type cublas struct {
	handle                                                  uintptr
	create, destroy, setStream, setMath, setWorkspace, gemm dynlib.Func
	lt                                                      *cublasLt // or nil
	// workspace never moves. Without it, cuBLAS would allocate inside a recorded graph.
	workspace kernel.Buffer

	// What the library reads, on the heap.
	alpha, beta uint64 // in the compute type's bits
	attribute   uint64
}

// Constants of cublas_api.h and library_types.h.
const (
	blasCompute32 = 68 // plain float32, not TF32
	blasCompute64 = 70
	blasSumInFull = 16             // never add partial sums in a half type
	blasAlgorithm = math.MaxUint32 // −1, the default
)

var blasTypes = map[kernel.Type]uintptr{kernel.Float32: 0, kernel.Float64: 1, kernel.Float16: 2, kernel.BFloat16: 14}

//go:uintptrescapes
func blasCall(f *dynlib.Func, args ...uintptr) error {
	if status := f.Call(args...); status != 0 {
		return fmt.Errorf("%s: cuBLAS status %d", f.Name, status)
	}
	return nil
}

// findCUBLAS passes over version 13 where it cannot serve. That it loads says nothing of the card.
func (d *Device) findCUBLAS() (*cublas, error) {
	driver, err := driverVersion()
	if err != nil {
		return nil, err
	}
	candidates, obstacle := cublasLibrary.candidates(), d.obstacleToCUBLAS13(driver)
	if obstacle == nil {
		return openCUBLAS(d.stream, candidates)
	}
	b, err := openCUBLAS(d.stream, slices.DeleteFunc(candidates, isCUBLAS13))
	if err != nil {
		return nil, errors.Join(obstacle, err)
	}
	return b, nil
}

func (l limits) obstacleToCUBLAS13(driver int) error {
	switch {
	case l.computeMajor == 7 && l.computeMinor < 5:
		return fmt.Errorf("a GPU of compute capability 7.%d needs cuBLAS 12, since 13 begins at 7.5", l.computeMinor)
	case driver < 13000:
		return errors.New("this driver needs cuBLAS 12, since 13 begins at driver 580")
	}
	return nil
}

func isCUBLAS13(path string) bool {
	if target, err := filepath.EvalSymlinks(path); err == nil && filepath.IsAbs(path) {
		path = target
	}
	return strings.Contains(filepath.Base(path), ".so.13")
}

// openCUBLAS takes the first candidate that loads and works with this driver.
func openCUBLAS(stream uintptr, candidates []string) (*cublas, error) {
	var failures []error
	for _, path := range candidates {
		b, err := tryCUBLAS(stream, path)
		if err == nil {
			return b, nil
		}
		if filepath.IsAbs(path) || errors.Is(err, errCUBLASStart) {
			failures = append(failures, err)
		}
	}
	return nil, errors.Join(append([]error{errNoCUBLAS}, failures...)...)
}

var errCUBLASStart = errors.New("was loaded, but does not start")

var errNoCUBLAS = errors.New("matrix products need cuBLAS, which does not come with the driver and was not found: " +
	"install the CUDA toolkit, or run `conda install -c conda-forge libcublas=12` or `pip install nvidia-cublas-cu12`, " +
	"or set " + cublasLibrary.variable + " to the path of libcublas.so")

func tryCUBLAS(stream uintptr, path string) (*cublas, error) {
	if dir, name := filepath.Split(path); dir != "" {
		// Its companion may lie off the loader's path; if it is needed and missing, the next Open says so.
		_, _ = dynlib.Open(dir + strings.Replace(name, "cublas", "cublasLt", 1))
	}
	lib, err := dynlib.Open(path)
	if err != nil {
		return nil, err
	}
	b := &cublas{
		create: dynlib.Func{Name: "cublasCreate_v2"}, destroy: dynlib.Func{Name: "cublasDestroy_v2"},
		setStream: dynlib.Func{Name: "cublasSetStream_v2"}, setMath: dynlib.Func{Name: "cublasSetMathMode"},
		setWorkspace: dynlib.Func{Name: "cublasSetWorkspace_v2"}, gemm: dynlib.Func{Name: "cublasGemmStridedBatchedEx"}, lt: bindCUBLASLt(lib),
	}
	if err := lib.Bind(&b.create, &b.destroy, &b.setStream, &b.setMath, &b.setWorkspace, &b.gemm); err != nil {
		return nil, err
	}
	if err := blasCall(&b.create, uintptr(unsafe.Pointer(&b.handle))); err != nil {
		return nil, fmt.Errorf("%s %w: %w", path, errCUBLASStart, err)
	}
	return b, errors.Join(blasCall(&b.setStream, b.handle, stream), blasCall(&b.setMath, b.handle, blasSumInFull))
}

func (b *cublas) close() error {
	if b == nil {
		return nil
	}
	return errors.Join(b.lt.dropPlans(), blasCall(&b.destroy, b.handle))
}

// blasWorkspaceBytes is what NVIDIA recommends for the card.
func (l limits) blasWorkspaceBytes() int {
	if l.computeMajor >= 9 {
		return 32 << 20
	}
	return 4 << 20
}

// readyCUBLAS checks that cuBLAS can take c, and starts it on first use.
func (d *Device) readyCUBLAS(c kernel.MatMul) error {
	if max(c.Batch, c.M, c.N, c.K) > math.MaxInt32 {
		return fmt.Errorf("a product of %d×%d by %d×%d has a side too long for cuBLAS", c.M, c.K, c.K, c.N)
	}
	if d.blas != nil {
		return nil
	}
	b, err := d.findCUBLAS()
	if err != nil {
		return err
	}
	b.workspace, err = d.Alloc(kernel.Uint8, d.blasWorkspaceBytes())
	if err != nil {
		return errors.Join(err, b.close())
	}
	d.blas = b
	return blasCall(&b.setWorkspace, b.handle, uintptr(b.workspace.Device), uintptr(b.workspace.Bytes()))
}

// setFactors makes the next product of type t add to a matrix, or not.
func (b *cublas) setFactors(t kernel.Type, adds bool) {
	b.alpha, b.beta = uint64(math.Float32bits(1)), 0
	if t == kernel.Float64 {
		b.alpha = math.Float64bits(1)
	}
	if adds {
		b.beta = b.alpha
	}
}

func (d *Device) multiply(c kernel.MatMul) error {
	if err := d.readyCUBLAS(c); err != nil {
		return err
	}
	if done, err := d.multiplyShallow(c, kernel.Buffer{}); done {
		return err
	}
	// On plain products cuBLASLt is no faster.
	if c.Accumulate && c.A.Type.IsHalf() {
		if done, err := d.multiplyAndAdd(c, c.C); done || err != nil {
			return err
		}
	}
	if c.Bias.Present() {
		if done, err := d.multiplyAndAdd(c, kernel.Buffer{}); done || err != nil {
			return err
		}
		_, _, ldc := c.Strides()
		err := d.stridedCopy(kernel.StridedCopy{
			Shape: []int{c.Batch * c.M, c.N}, SrcStrides: []int{0, 1}, DstStrides: []int{ldc, 1}, Src: c.Bias, Dst: c.C,
		})
		if err != nil {
			return err
		}
	}
	return d.gemm(c)
}

// gemm takes any bias to be in C already.
func (d *Device) gemm(c kernel.MatMul) error {
	lda, ldb, ldc := c.Strides()
	b, compute := d.blas, uintptr(blasCompute32)
	if c.C.Type == kernel.Float64 {
		compute = blasCompute64
	}
	b.setFactors(c.C.Type, c.Accumulate || c.Bias.Present())
	// cuBLAS is column-major, so it is asked for Cᵀ = Bᵀ·Aᵀ.
	return blasCall(&b.gemm, b.handle, uintptr(flag(c.TransB)), uintptr(flag(c.TransA)), uintptr(c.N), uintptr(c.M), uintptr(c.K),
		uintptr(unsafe.Pointer(&b.alpha)),
		uintptr(c.B.Device), blasTypes[c.B.Type], uintptr(ldb), uintptr(c.K*c.N),
		uintptr(c.A.Device), blasTypes[c.A.Type], uintptr(lda), uintptr(c.M*c.K),
		uintptr(unsafe.Pointer(&b.beta)),
		uintptr(c.C.Device), blasTypes[c.C.Type], uintptr(ldc), uintptr(c.M*c.N),
		uintptr(c.Batch), compute, blasAlgorithm)
}
