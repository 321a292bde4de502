package cuda

import (
	"bytes"
	"math"
	"regexp"
	"sync"
	"unsafe"
)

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

var ptxTarget = regexp.MustCompile(`\n\.target sm_\d+`)

// uncovered gives a kernel that is built on overlap.cuh or cluster.cuh its instructions for this card.
// That is the real one, since the kernel outlasts any pretence.
func (d *Device) uncovered(text []byte) ([]byte, error) {
	cover := []byte("// sm_90:")
	if !bytes.Contains(text, cover) {
		return text, nil
	}
	var major int32
	if err := call(cuDeviceGetAttr, uintptr(unsafe.Pointer(&major)), attrComputeMajor, uintptr(d.handle)); err != nil || major < 9 {
		return text, err
	}
	return bytes.ReplaceAll(ptxTarget.ReplaceAll(text, []byte("\n.target sm_90")), cover, nil), nil
}

// overlappingFunction is function for a kernel that is built on overlap.cuh.
func (d *Device) overlappingFunction(k kernelName, dynamicShared bool) (uintptr, error) {
	if f, ok := d.functions[k]; ok {
		return f, nil
	}
	f, err := d.function(k, dynamicShared)
	if err != nil {
		return 0, err
	}
	// Kernels run side by side on a multiprocessor only if they give shared memory the same percentage of its cache.
	return f, call(cuFuncSetAttribute, f, funcSharedCarveout, 100)
}

// launchOverlapping is launch for a kernel that is built on overlap.cuh, and so may start before the one ahead of it has ended.
func launchOverlapping[Args any](d *Device, k kernelName, g grid, args Args) error {
	f, err := d.overlappingFunction(k, g.mayShare)
	if err != nil {
		return err
	}
	if d.computeMajor < 9 || !graphsHoldOverlaps() || g.blocks > math.MaxInt32 {
		return launch(d, k, g, args)
	}
	return d.launchWith([9]uint64{launchSerializesByProgram, 1}, f, g, pack(&d.launchArgs, args))
}
