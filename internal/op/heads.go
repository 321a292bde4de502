package op

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
)

// SplitHeads turns [batch, seq, Heads·dim] into [batch, Heads, seq, dim]. It resolves to a [Transpose].
type SplitHeads struct{ Heads int }

func (SplitHeads) Name() string { return "ops.SplitHeads" }

func (o SplitHeads) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	if len(x.Shape) != 3 || o.Heads < 1 || x.Shape[2]%o.Heads != 0 {
		return adapter.Def{}, fmt.Errorf("x has shape %v; for %d heads, want [batch seq heads·dim]", []int(x.Shape), o.Heads)
	}
	batch, seq, dim := x.Shape[0], x.Shape[1], x.Shape[2]/o.Heads
	return Transpose{View: []int{batch, seq, o.Heads, dim}, Order: []int{0, 2, 1, 3}, Shape: []int{batch, o.Heads, seq, dim}}.Define(in)
}

// MergeHeads undoes [SplitHeads].
type MergeHeads struct{}

func (MergeHeads) Name() string { return "ops.MergeHeads" }

func (MergeHeads) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	if len(x.Shape) != 4 {
		return adapter.Def{}, fmt.Errorf("x has shape %v; want [batch heads seq dim]", []int(x.Shape))
	}
	batch, heads, seq, dim := x.Shape[0], x.Shape[1], x.Shape[2], x.Shape[3]
	return Transpose{View: x.Shape, Order: []int{0, 2, 1, 3}, Shape: []int{batch, seq, heads * dim}}.Define(in)
}
