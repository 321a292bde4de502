package cuda

import (
	"fmt"
	"math"
	"structs"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// grid is the shape of a launch.
type grid struct {
	blocks, blocksY int // blocksY may be 0 for 1
	threads         int
	shared          int
	cluster         int  // of so many blocks, or 0 if the kernel does not leave that to its launch
	mayShare        bool // the kernel may be given dynamic shared memory, now or later
}

const (
	warp           = 32
	defaultThreads = 256
	maxThreads     = 1024
)

// oneEach is a grid with a thread for each of n things.
func oneEach(n int) grid {
	return grid{blocks: kernel.CeilDiv(n, defaultThreads), threads: defaultThreads}
}

var oneBlock = grid{blocks: 1, threads: maxThreads}

// launchArgs is heap memory for the driver to read a kernel's one argument from.
type launchArgs struct {
	list  [1]unsafe.Pointer
	words [256]uint64
}

func launch[Args any](d *Device, k kernelName, g grid, args Args) error {
	f, err := d.function(k, g.mayShare)
	if err != nil {
		return err
	}
	if g.blocks > math.MaxInt32 {
		return fmt.Errorf("kernel %s needs %d blocks; the most is %d", k.name, g.blocks, math.MaxInt32)
	}
	if g.cluster > 0 {
		return d.launchWith(inClusters(g.cluster), f, g, pack(&d.launchArgs, args))
	}
	return call(cuLaunchKernel, f, uintptr(g.blocks), uintptr(max(g.blocksY, 1)), 1, uintptr(g.threads), 1, 1,
		uintptr(g.shared), d.stream, pack(&d.launchArgs, args), 0)
}

var cuLaunchKernelEx = driverFunc("cuLaunchKernelEx")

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

func (d *Device) launchWith(attribute [9]uint64, f uintptr, g grid, args uintptr) error {
	return call(cuLaunchKernelEx, uintptr(unsafe.Pointer(d.newLaunchConfig(attribute, g))), f, args, 0)
}

func (d *Device) newLaunchConfig(attribute [9]uint64, g grid) *launchConfig {
	config := &launchConfig{
		grid: [3]uint32{uint32(g.blocks), uint32(max(g.blocksY, 1)), 1}, block: [3]uint32{uint32(g.threads), 1, 1},
		shared: uint32(g.shared), stream: d.stream, count: 1, attribute: attribute,
	}
	config.attributes = &config.attribute
	return config
}

// pack copies args to a, and gives the address of a list of that one argument.
func pack[Args any](a *launchArgs, args Args) uintptr {
	copy(a.words[:unsafe.Sizeof(args)/8], unsafe.Slice((*uint64)(unsafe.Pointer(&args)), unsafe.Sizeof(args)/8))
	a.list[0] = unsafe.Pointer(&a.words)
	return uintptr(unsafe.Pointer(&a.list))
}

func indicesOf(b kernel.Buffer) indices { return indices{data: b.Device, bytes: int64(b.Type.Size())} }

func flag(b bool) int64 {
	if b {
		return 1
	}
	return 0
}
