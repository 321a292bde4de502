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
// It takes the best of one to eight streams a core, each at several distances of prefetching.
func readBandwidth() (best float64, err error) {
	const piece = 64 // elements of one stream that are read together
	isa, err := cpu.ISA()
	if err != nil {
		return 0, err
	}
	memory := beyondCaches()
	for _, ahead := range []uintptr{0, 1 << 10, 4 << 10} {
		for _, streams := range []int{1, 2, 4, 8} {
			length, cols := len(memory)/threads()/streams/piece*piece-piece, piece // less a piece, so that they fall into different sets of the cache
			if streams == 1 {
				cols = length
			}
			start := time.Now()
			parallel.For(threads(), func(task int) {
				t := simd.Tile[float32]{Acc: make([]float32, streams), Rows: streams, Cols: cols, Stride: length, NextSize: min(int(ahead), 4)}
				for at := 0; at < length; at += cols {
					t.X = memory[task*streams*length+at:]
					t.Next = uintptr(unsafe.Pointer(&t.X[0])) + ahead
					isa.Float32.Max.Rows(&t)
				}
			})
			best = max(best, float64(4*length*streams*threads())/time.Since(start).Seconds())
		}
	}
	return best, nil
}
