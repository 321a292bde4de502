package formulatest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// sideBySide writes x·bias and x + bias to the first columns of a matrix, and −x to a packed one.
func sideBySide(a *arena, stored kernel.Type, rows, width, stride int) kernel.Map {
	part := kernel.Layout{Shape: []int{rows, width}, Strides: []int{stride, 1}}
	matrix := a.buffer(stored, rows*stride, 0)
	return kernel.Map{
		Formula: kernel.Formula{
			Terms:   []kernel.Term{input(0), input(1), binary(kernel.Mul, 0, 1), binary(kernel.Add, 0, 1), unary(kernel.Neg, 0)},
			Results: []int{2, 3, 4},
		},
		In:         []kernel.Buffer{a.buffer(stored, rows*width, 0), a.buffer(stored, width, 0)},
		Layouts:    []kernel.Layout{{}, {Shape: []int{rows, width}, Strides: []int{0, 1}}},
		Out:        []kernel.Buffer{matrix, matrix.From(width), a.buffer(stored, rows*width, 0)},
		OutLayouts: []kernel.Layout{part, part, {}},
	}
}

func TestOutputsSideBySide(t *testing.T) {
	onEach(t, func(b backend) {
		for _, stored := range []kernel.Type{kernel.Float32, kernel.Float64, kernel.BFloat16} {
			for _, size := range [][3]int{{40, 2304, 4608}, {7, 12, 32}, {9, 1, 8}, {1, 5, 11}, {3, 301, 603}} {
				rows, width, stride := size[0], size[1], size[2]
				a := newArena(4, rows*stride)
				c := sideBySide(a, stored, rows, width, stride)
				for _, in := range c.In {
					for i := range in.Len {
						in.SetFloat(i, float64(i%13-6))
					}
				}
				matrix, negated := valuesOf(c.Out[0]), make([]float64, rows*width)
				for i, x := range valuesOf(c.In[0]) {
					bias, at := c.In[1].Float(i%width), i/width*stride+i%width
					matrix[at], matrix[at+width], negated[i] = x*bias, x+bias, -x
				}
				b.run(a, c)
				require.Equal(b, matrix, valuesOf(c.Out[0]), "%v %v", stored, size)
				require.Equal(b, negated, valuesOf(c.Out[2]), "%v %v", stored, size)
			}
		}
	})
}

func TestOutputsSideBySideMustFitAndNotOverlap(t *testing.T) {
	for want, spoil := range map[string]func(c *kernel.Map){
		"has 3 outputs and 2 layouts":                   func(c *kernel.Map) { c.OutLayouts = c.OutLayouts[:2] },
		"want packed rows within its 19 elements":       func(c *kernel.Map) { c.Out[1].Len = 19 },
		"output 1 of a formula overlaps another output": func(c *kernel.Map) { c.Out[1] = c.Out[0].From(3) },
		"input 0 of a formula overlaps output 0":        func(c *kernel.Map) { c.In[0] = c.Out[0] },
	} {
		c := sideBySide(newArena(4, 24), kernel.Float32, 3, 4, 8)
		spoil(&c)
		require.ErrorContains(t, cpu.Backend{}.Run("test", c), want)
	}
}
