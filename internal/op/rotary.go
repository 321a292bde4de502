package op

import (
	"cmp"
	"fmt"
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Rotary turns pairs of elements of x, which is [..., seq, dim], through the angles in its second operand: see [RotaryTable].
type Rotary struct{}

func (Rotary) Name() string { return "ops.Rotary" }

func (Rotary) Define(in adapter.Operands) (adapter.Def, error) {
	x, xErr := in.Float(0, "x")
	table, tableErr := in.Any(1, "the table of angles")
	if err := cmp.Or(xErr, tableErr); err != nil {
		return adapter.Def{}, err
	}
	want, err := rotarySpec(x)
	if err == nil {
		err = table.Expect(want.Dtype, want.Shape)
	}
	if err != nil {
		return adapter.Def{}, err
	}
	width, size := want.Shape[2], want.Len()/2
	turn := func(back bool, x, table, y kernel.Buffer) kernel.Call {
		return kernel.Rotate{Pairing: kernel.Pairing{Width: width}, Back: back, X: x, Cosines: table.Slice(0, size), Sines: table.Slice(size, size), Y: y}
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape,
		Forward: func(a adapter.Args) kernel.Call { return turn(false, a.In[0], a.In[1], a.Out) },
		Grads:   []adapter.Grad{{Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call { return turn(true, a.Upstream, a.In[1], a.Grad) }}},
	}, nil
}

func rotarySpec(x adapter.Operand) (value.Spec, error) {
	last, err := x.Axis(-1)
	if err != nil {
		return value.Spec{}, err
	}
	if last < 1 || x.Shape[last]%2 != 0 {
		return value.Spec{}, fmt.Errorf("x has shape %v; want [... seq dim] with dim even", []int(x.Shape))
	}
	return value.Spec{Dtype: x.Wide(), Shape: []int{2, x.Shape[last-1], x.Shape[last]}}, nil
}

// RotaryTable holds the cosines and the sines of a [kernel.Rotate] of x, for positions that count from first.
// It takes the angles in float64, since at late positions they have too many digits for float32.
func RotaryTable(x adapter.Operand, base float64, first int) (*tensor.Dense, error) {
	spec, err := rotarySpec(x)
	if err == nil {
		err = Within("base", base, 1, math.MaxFloat32, "a finite number, 1 or more")
	}
	if err != nil {
		return nil, err
	}
	table, err := spec.AllocHost()
	if err != nil {
		return nil, fmt.Errorf("the table of angles: %w", err)
	}
	positions, width := spec.Shape[1], spec.Shape[2]
	for j := range width / 2 {
		frequency := math.Pow(base, -2*float64(j)/float64(width))
		for p := range positions {
			sine, cosine := math.Sincos((float64(first) + float64(p)) * frequency)
			for i, v := range [...]float64{cosine, cosine, -sine, sine} {
				table.SetFloat((i/2*positions+p)*width+i%2*width/2+j, v)
			}
		}
	}
	return spec.Dense(table), nil
}
