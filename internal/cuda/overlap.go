package cuda

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"strconv"
	"structs"
	"sync"
	"unsafe"
)

var cuLaunchKernelEx = driverFunc("cuLaunchKernelEx")

// Constants of cuda.h.
const (
	funcSharedCarveout        = 9
	launchSerializesByProgram = 6
)

// graphsHoldOverlaps reports whether the driver can capture a programmatic dependent launch, as it can from CUDA 12.3.
var graphsHoldOverlaps = sync.OnceValue(func() bool {
	version, err := driverVersion()
	return err == nil && version >= 12030
})

var ptxHook = func(_ *Device, _ string, text []byte) []byte { return text }

func tune(name string, usual int) int {
	if n, err := strconv.Atoi(os.Getenv(name)); err == nil {
		return n
	}
	return usual
}

func (d *Device) overlaps() bool {
	return d.computeMajor >= 9 && graphsHoldOverlaps() && tune("PDL", 1) == 1
}

var ptxTarget = regexp.MustCompile(`\n\.target sm_\d+`)

// overlappingFunction loads a kernel that is built on overlap.cuh, with its instructions for this card uncovered.
func (d *Device) overlappingFunction(k kernelName, dynamicShared bool) (uintptr, error) {
	if f, ok := d.functions[k]; ok {
		return f, nil
	}
	if err := d.checkType(k.stored); err != nil {
		return 0, err
	}
	slog.Debug("fusegrad: loading a GPU kernel", slog.String("source", k.source), slog.String("name", k.name), slog.Any("type", k.stored))
	text, err := readPTX(fmt.Sprintf("%s_%v.ptx.gz", k.source, k.stored))
	if err != nil {
		return 0, err
	}
	text = onlyKernel(text, k.name)
	// Even while it pretends to be older, since the kernel outlasts that.
	var major int32
	if err := call(cuDeviceGetAttr, uintptr(unsafe.Pointer(&major)), attrComputeMajor, uintptr(d.handle)); err != nil {
		return 0, err
	}
	if major >= 9 {
		text = bytes.ReplaceAll(ptxTarget.ReplaceAll(text, []byte("\n.target sm_90")), []byte("// sm_90:"), nil)
	}
	f, err := d.compile(ptxHook(d, k.name, text), k.name)
	if err == nil && dynamicShared {
		err = call(cuFuncSetAttribute, f, funcMaxDynamicShared, uintptr(d.sharedPerBlock-staticShared))
	}
	// Kernels share a multiprocessor only if they divide its memory alike between the cache and shared memory.
	if err = errors.Join(err, call(cuFuncSetAttribute, f, funcSharedCarveout, 100)); err != nil {
		return 0, fmt.Errorf("kernel %s: %w", k.name, err)
	}
	d.functions[k] = f
	return f, nil
}

// launchConfig is CUlaunchConfig, followed by its one CUlaunchAttribute.
type launchConfig struct {
	_           structs.HostLayout
	grid, block [3]uint32
	shared      uint32
	stream      uintptr
	attributes  *[9]uint64
	count       uint32

	attribute [9]uint64
}

// launchOverlapping is launch for a kernel that is built on overlap.cuh.
func launchOverlapping[Args any](d *Device, k kernelName, g grid, args Args) error {
	f, err := d.overlappingFunction(k, g.mayShare)
	if err != nil {
		return err
	}
	if !d.overlaps() || g.blocks > 1<<31-1 {
		return launch(d, k, g, args)
	}
	config := &launchConfig{
		grid: [3]uint32{uint32(g.blocks), uint32(max(g.blocksY, 1)), 1}, block: [3]uint32{uint32(g.threads), 1, 1},
		shared: uint32(g.shared), stream: d.stream, count: 1,
		attribute: [9]uint64{launchSerializesByProgram, 1},
	}
	config.attributes = &config.attribute
	a := &d.launchArgs
	*(*Args)(unsafe.Pointer(&a.words)) = args
	a.list[0] = unsafe.Pointer(&a.words)
	return call(cuLaunchKernelEx, uintptr(unsafe.Pointer(config)), f, uintptr(unsafe.Pointer(&a.list)), 0)
}
