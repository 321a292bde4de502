package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (e engine[T]) adamWStep(c *kernel.AdamWStep) {
	gradScale := c.Tensors[0].GradScale
	if c.ClipNorm != 0 {
		length := e.gradientLength(c.Tensors)
		c.Length.SetFloat(0, length)
		if !(length < math.Inf(1)) {
			return
		}
		gradScale = kernel.ClipFactor(c.ClipNorm, length)
	}
	for _, t := range c.Tensors {
		t.GradScale = gradScale
		e.adamW(t.AdamW)
		if t.Half.Present() {
			cast(e.codecs, kernel.Cast{Src: t.W, Dst: t.Half})
		}
	}
}

func (e engine[T]) gradientLength(tensors []kernel.AdamWTensor) float64 {
	length, _ := kernel.Length(func(scale float64) (total float64, _ error) {
		for i := range tensors {
			total = e.addSquares(total, tensors[i].G, scale)
		}
		return total, nil
	})
	return length
}
