package cpu

import (
	"bytes"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func expertLoad(c kernel.ExpertLoad) {
	load, padding := kernel.Elements[int32](c.Load), kernel.Elements[byte](c.Padding)
	topK := c.Expert.Len / len(padding)
	clear(load)
	for pair, expert := range kernel.Elements[int32](c.Expert) {
		if padding[pair/topK] == 0 {
			load[expert]++
		}
	}
}

func meanWeights[T simd.Float](c kernel.MeanWeights) {
	y, padding := kernel.Elements[T](c.Y), kernel.Elements[byte](c.Padding)
	kept := len(y)
	if c.Padding.Present() {
		kept = bytes.Count(padding, []byte{0})
	}
	fill(y, 1/T(max(kept, 1)))
	for i, padded := range padding {
		if padded != 0 {
			y[i] = 0
		}
	}
}
