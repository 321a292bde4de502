package cuda

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/dynlib"
)

// ErrNoDevice is the error of opening a GPU where there is none to use.
var ErrNoDevice = errors.New("no usable NVIDIA GPU")

// oldestDriver is the CUDA version of the toolkit that made the PTX.
const oldestDriver = 12000

var driverFuncs []*dynlib.Func

func driverFunc(name string) *dynlib.Func {
	f := &dynlib.Func{Name: name}
	driverFuncs = append(driverFuncs, f)
	return f
}

var (
	cuInit              = driverFunc("cuInit")
	cuDriverGetVersion  = driverFunc("cuDriverGetVersion")
	cuGetErrorString    = driverFunc("cuGetErrorString")
	cuDeviceGetCount    = driverFunc("cuDeviceGetCount")
	cuDeviceGet         = driverFunc("cuDeviceGet")
	cuDeviceGetName     = driverFunc("cuDeviceGetName")
	cuDeviceGetUUID     = driverFunc("cuDeviceGetUuid_v2")
	cuDeviceGetAttr     = driverFunc("cuDeviceGetAttribute")
	cuContextRetain     = driverFunc("cuDevicePrimaryCtxRetain")
	cuContextRelease    = driverFunc("cuDevicePrimaryCtxRelease_v2")
	cuContextSetCurrent = driverFunc("cuCtxSetCurrent")
	cuStreamCreate      = driverFunc("cuStreamCreate")
	cuStreamDestroy     = driverFunc("cuStreamDestroy_v2")
	cuStreamSynchronize = driverFunc("cuStreamSynchronize")
	cuStreamQuery       = driverFunc("cuStreamQuery")
	cuMemGetInfo        = driverFunc("cuMemGetInfo_v2")
	cuMemAlloc          = driverFunc("cuMemAlloc_v2")
	cuMemFree           = driverFunc("cuMemFree_v2")
	cuMemHostAlloc      = driverFunc("cuMemHostAlloc")
	cuMemFreeHost       = driverFunc("cuMemFreeHost")
	cuMemcpyHtoD        = driverFunc("cuMemcpyHtoD_v2")
	cuMemcpyDtoH        = driverFunc("cuMemcpyDtoH_v2")
	cuMemcpyDtoDAsync   = driverFunc("cuMemcpyDtoDAsync_v2")
	cuModuleLoadData    = driverFunc("cuModuleLoadData")
	cuModuleUnload      = driverFunc("cuModuleUnload")
	cuModuleGetFunction = driverFunc("cuModuleGetFunction")
	cuFuncSetAttribute  = driverFunc("cuFuncSetAttribute")
	cuTensorMapEncode   = driverFunc("cuTensorMapEncodeTiled")
	cuLaunchKernel      = driverFunc("cuLaunchKernel")
)

// Constants of cuda.h.
const (
	statusOutOfMemory = 2
	statusNotReady    = 600

	attrMultiprocessors  = 16
	attrComputeMajor     = 75
	attrComputeMinor     = 76
	attrSharedPerSM      = 81
	attrSharedPerBlock   = 97
	funcMaxDynamicShared = 8
	hostAllocDeviceMap   = 2
)

var loadDriver = sync.OnceValue(func() error {
	lib, err := dynlib.Open("libcuda.so.1")
	if err != nil {
		return fmt.Errorf("%w: the NVIDIA driver cannot be loaded: %w", ErrNoDevice, err)
	}
	if err := startDriver(lib.Bind); err != nil {
		return fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	return nil
})

// startDriver asks for the version first, since an old driver lacks some of the other functions.
func startDriver(bind func(...*dynlib.Func) error) error {
	if err := bind(cuDriverGetVersion, cuGetErrorString); err != nil {
		return err
	}
	version, err := driverVersion()
	if err != nil {
		return err
	}
	if version < oldestDriver {
		return fmt.Errorf("the driver supports CUDA %d.%d; want 12.0 (driver 525) or later", version/1000, version%1000/10)
	}
	if err := bind(driverFuncs...); err != nil {
		return err
	}
	return call(cuInit, 0)
}

// driverVersion is the newest CUDA that the driver supports, as 1000·major + 10·minor.
func driverVersion() (int, error) {
	var version int32
	err := call(cuDriverGetVersion, uintptr(unsafe.Pointer(&version)))
	return int(version), err
}

type driverError struct {
	function string
	status   int
}

func (e driverError) Error() string {
	var text *byte
	cuGetErrorString.Call(uintptr(e.status), uintptr(unsafe.Pointer(&text)))
	return fmt.Sprintf("%s: %s (CUDA error %d)", e.function, goString(text), e.status)
}

//go:uintptrescapes
func call(f *dynlib.Func, args ...uintptr) error {
	if status := f.Call(args...); status != 0 {
		return driverError{f.Name, status}
	}
	return nil
}

func goString(text *byte) string {
	if text == nil {
		return "unknown error"
	}
	n := 0
	for *(*byte)(unsafe.Add(unsafe.Pointer(text), n)) != 0 {
		n++
	}
	return string(unsafe.Slice(text, n))
}

func cString(s string) *byte { return &append([]byte(s), 0)[0] }
