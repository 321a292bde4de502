package ops

import (
	"fmt"
	"math"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Rotary returns the rotary position embedding of x, of shape [..., seq, dim] with dim even.
// At position p, counted from first, elements j and j + dim/2 are turned together through
// the angle p·base^(−2j/dim), as in GPT-NeoX and Hugging Face's Llama. The usual base is 10000.
func Rotary(x *Node, base float64, first int) (*Node, error) {
	const name = "ops.Rotary"
	in, last, err := alongAxis(name, x, -1)
	if err != nil {
		return nil, err
	}
	if err = within("base", base, 1, math.MaxFloat32, "a finite number, 1 or more"); last < 1 || in.Shape[last]%2 != 0 {
		err = fmt.Errorf("x has shape %v; want [... seq dim] with dim even", []int(in.Shape))
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	table := value.Spec{Dtype: in.Wide(), Shape: []int{2, in.Shape[last-1], in.Shape[last]}}
	elements, err := table.AllocHost()
	if err != nil {
		return nil, invalid(name, fmt.Errorf("the table of angles: %w", err))
	}
	fillRotaryTable(elements, table.Shape[1], table.Shape[2], base, first)
	size := table.Len() / 2
	turn := func(back bool, x, table, y kernel.Buffer) kernel.Call {
		return kernel.Rotate{Width: in.Shape[last], Back: back, X: x, Cosines: table.Slice(0, size), Sines: table.Slice(size, size), Y: y}
	}
	angles := gorgonia.NewConstant(table.Dense(elements), gorgonia.WithName(fmt.Sprint("rotary table ", base, first, table)))
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint("base ", base, " from ", first), Dtype: in.Dtype, Shape: in.Shape,
		Forward: func(a adapter.Args) kernel.Call { return turn(false, a.In[0], a.In[1], a.Out) },
		Grads:   []adapter.Grad{{Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call { return turn(true, a.Upstream, a.In[1], a.Grad) }}},
	}, x, angles)
}

// fillRotaryTable takes the angles in float64, since at late positions they have too many digits for float32.
func fillRotaryTable(table kernel.Buffer, positions, width int, base float64, first int) {
	for j := range width / 2 {
		frequency := math.Pow(base, -2*float64(j)/float64(width))
		for p := range positions {
			sine, cosine := math.Sincos((float64(first) + float64(p)) * frequency)
			for i, v := range [...]float64{cosine, cosine, -sine, sine} {
				table.SetFloat((i/2*positions+p)*width+i%2*width/2+j, v)
			}
		}
	}
}
