package ops

import (
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Rotary returns the rotary position embedding of x, of shape [..., seq, dim] with dim even.
// At position p, counted from first, elements j and j + dim/2 are turned together through
// the angle p·base^(−2j/dim), as in GPT-NeoX and Hugging Face's Llama. The usual base is 10000.
func Rotary(x *Node, base float64, first int) (*Node, error) {
	rotary := op.Rotary{}
	in, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return nil, invalid(rotary.Name(), err)
	}
	table, err := op.RotaryTable(in, base, first)
	if err != nil {
		return nil, invalid(rotary.Name(), err)
	}
	name := fmt.Sprint("rotary table ", base, first, table.Dtype(), table.Shape())
	return adapter.ApplyOp(rotary, x, gorgonia.NewConstant(table, gorgonia.WithName(name)))
}
