package cuda

import (
	"embed"
	"fmt"
	"math"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

//go:generate bash kernels/build.sh

//go:embed kernels/ptx/*.ptx
var ptx embed.FS

// moduleKey names the PTX of one source file for one storage type.
type moduleKey struct {
	source string
	stored kernel.Type
}

func (k moduleKey) path() string { return fmt.Sprintf("kernels/ptx/%s_%v.ptx", k.source, k.stored) }

type kernelName struct {
	moduleKey
	name string
}

func kernelOf(source, name string, stored kernel.Type) kernelName {
	return kernelName{moduleKey{source, stored}, name}
}

// function loads a kernel, and its module, when it is first wanted.
func (d *Device) function(k kernelName, dynamicShared bool) (uintptr, error) {
	if f, ok := d.functions[k]; ok {
		return f, nil
	}
	module, ok := d.modules[k.moduleKey]
	if !ok {
		if k.stored == kernel.BFloat16 && d.computeMajor < 8 {
			return 0, fmt.Errorf("bfloat16 needs compute capability 8, and %s has %d; use float16", d.Name, d.computeMajor)
		}
		text, err := ptx.ReadFile(k.path())
		if err != nil {
			return 0, err
		}
		if err := call(cuModuleLoadData, uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(cString(string(text))))); err != nil {
			return 0, err
		}
		d.modules[k.moduleKey] = module
	}
	var f uintptr
	err := call(cuModuleGetFunction, uintptr(unsafe.Pointer(&f)), module, uintptr(unsafe.Pointer(cString(k.name))))
	if err == nil && dynamicShared {
		err = call(cuFuncSetAttribute, f, funcMaxDynamicShared, uintptr(d.sharedPerBlock-staticShared))
	}
	if err != nil {
		return 0, fmt.Errorf("kernel %s: %w", k.name, err)
	}
	d.functions[k] = f
	return f, nil
}

// grid is the shape of a launch.
type grid struct {
	blocks, blocksY int // blocksY may be 0 for 1
	threads         int
	shared          int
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
	words [128]uint64
}

func launch[Args any](d *Device, k kernelName, g grid, args Args) error {
	f, err := d.function(k, g.mayShare)
	if err != nil {
		return err
	}
	if g.blocks > math.MaxInt32 {
		return fmt.Errorf("kernel %s needs %d blocks; the most is %d", k.name, g.blocks, math.MaxInt32)
	}
	a := &d.launchArgs
	copy(a.words[:unsafe.Sizeof(args)/8], unsafe.Slice((*uint64)(unsafe.Pointer(&args)), unsafe.Sizeof(args)/8))
	a.list[0] = unsafe.Pointer(&a.words)
	return call(cuLaunchKernel, f, uintptr(g.blocks), uintptr(max(g.blocksY, 1)), 1, uintptr(g.threads), 1, 1,
		uintptr(g.shared), d.stream, uintptr(unsafe.Pointer(&a.list)), 0)
}

// indices mirrors Indices in common.cuh.
type indices struct {
	data  uint64
	bytes int64
}

func indicesOf(b kernel.Buffer) indices { return indices{b.Device, int64(b.Type.Size())} }

func flag(b bool) int64 {
	if b {
		return 1
	}
	return 0
}
