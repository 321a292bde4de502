package main

import (
	"sync"
	"time"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// beyondCaches is filled, or it would all be one page of zeros.
var beyondCaches = sync.OnceValue(func() []float32 {
	memory := kernel.Elements[float32](kernel.NewHost(kernel.Float32, 96<<20))
	for i := range memory {
		memory[i] = float32(i)
	}
	return memory
})

// readBandwidth is the bytes a second that all cores read from memory, with next to no arithmetic.
// It takes the best of one stream a core and two, each at several distances of prefetching.
func readBandwidth() (best float64, err error) {
	isa, err := cpu.ISA()
	if err != nil {
		return 0, err
	}
	memory := beyondCaches()
	part := len(memory) / threads() / 2
	for _, ahead := range []uintptr{0, 1 << 10, 2 << 10, 4 << 10, 8 << 10} {
		for _, streams := range []int{1, 2} {
			start := time.Now()
			parallel.For(threads(), func(task int) {
				x := memory[2*task*part:][:2*part]
				t := simd.Tile[float32]{X: x, Y: x[part:], Acc: make([]float32, 1), Rows: 1, Cols: 2 * part / streams, NextSize: 4}
				t.Next, t.NextToo = uintptr(unsafe.Pointer(&t.X[0]))+ahead, uintptr(unsafe.Pointer(&t.Y[0]))+ahead
				if streams == 1 {
					isa.Float32.Max.Rows(&t)
				} else {
					isa.Float32.Dot.Rows(&t)
				}
			})
			best = max(best, float64(4*2*part*threads())/time.Since(start).Seconds())
		}
	}
	return best, nil
}
