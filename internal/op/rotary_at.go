package op

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// RotaryAngles is the cosines and sines of some positions and frequencies, for [RotaryAt] of rows of Width that are computed
// in Dtype. It is an op of its own so that every layer with the same positions shares one node.
type RotaryAngles struct {
	Dtype       tensor.Dtype
	Width       int
	Interleaved bool
	Factor      float64
}

func (RotaryAngles) Name() string { return RotaryAt{}.Name() }

func (o RotaryAngles) Define(in adapter.Operands) (adapter.Def, error) {
	positions, positionsErr := tokenIndices(in, 0, "positions")
	frequencies, frequenciesErr := in.Any(1, "frequencies")
	if err := cmp.Or(positionsErr, frequenciesErr, Finite("the attention factor", o.Factor)); err != nil {
		return adapter.Def{}, err
	}
	isWide := frequencies.Dtype == tensor.Float32 || frequencies.Dtype == tensor.Float64
	if !isWide || len(frequencies.Shape) != 1 || frequencies.Shape[0] > o.Width/2 {
		return adapter.Def{}, fmt.Errorf("%s; for rows of %d, want float32 or float64 [n] with n at most %d", describe(frequencies), o.Width, o.Width/2)
	}
	pairing := kernel.Pairing{Width: o.Width, Kept: o.Width - 2*frequencies.Shape[0], Interleaved: o.Interleaved}
	length := positions.Shape[len(positions.Shape)-1]
	return adapter.Def{
		Dtype: o.Dtype, Shape: []int{2, kernel.Product(positions.Shape) / length, length, o.Width},
		Forward: func(a adapter.Args) kernel.Call {
			cosines, sines := cosinesAndSines(a.Out)
			return kernel.RotaryAngles{Pairing: pairing, Length: length, Factor: o.Factor, Positions: a.In[0], Frequencies: a.In[1], Cosines: cosines, Sines: sines}
		},
	}, nil
}

func cosinesAndSines(b kernel.Buffer) (cosines, sines kernel.Buffer) {
	return b.Slice(0, b.Len/2), b.From(b.Len / 2)
}

// tokenIndices checks integers of shape [batch, seq] or [seq].
func tokenIndices(in adapter.Operands, i int, name string) (adapter.Operand, error) {
	o, err := indices(in, i, name)
	if err == nil && len(o.Shape) != 1 && len(o.Shape) != 2 {
		err = fmt.Errorf("%s has shape %v; want [batch seq] or [seq]", name, []int(o.Shape))
	}
	return o, err
}

// RotaryAt turns so many Pairs in each row of x through its second operand, a [RotaryAngles].
type RotaryAt struct {
	Pairs       int
	Interleaved bool
}

func (RotaryAt) Name() string { return "ops.RotaryAt" }

func (o RotaryAt) Define(in adapter.Operands) (adapter.Def, error) {
	x, xErr := in.Float(0, "x")
	table, tableErr := in.Any(1, "the table of angles")
	if err := cmp.Or(xErr, tableErr); err != nil {
		return adapter.Def{}, err
	}
	width := x.Shape[len(x.Shape)-1]
	call := kernel.Rotate{Pairing: kernel.Pairing{Width: width, Kept: width - 2*o.Pairs, Interleaved: o.Interleaved}, Sequences: table.Shape[1]}
	turn := func(back bool, x, table, y kernel.Buffer) kernel.Call {
		c := call
		c.Back, c.X, c.Y = back, x, y
		c.Cosines, c.Sines = cosinesAndSines(table)
		return c
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape,
		Forward: func(a adapter.Args) kernel.Call { return turn(false, a.In[0], a.In[1], a.Out) },
		Grads:   []adapter.Grad{{Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call { return turn(true, a.Upstream, a.In[1], a.Grad) }}},
	}, nil
}

// FitPositions checks the shape of positions against that of x, which neither op of a rotation sees together.
func FitPositions(x, positions adapter.Operand) error {
	rank := len(x.Shape)
	if rank < 2 {
		return fmt.Errorf("x has shape %v; want [batch heads seq dim]", []int(x.Shape))
	}
	batch, seq := 1, x.Shape[rank-2]
	if rank > 2 {
		batch = x.Shape[0]
	}
	for _, shape := range []tensor.Shape{{seq}, {1, seq}, {batch, seq}} {
		if slices.Equal(positions.Shape, shape) {
			return nil
		}
	}
	return fmt.Errorf("positions has shape %v; for x of shape %v, want [%d %d] or [%d]", []int(positions.Shape), []int(x.Shape), batch, seq, seq)
}

// DocumentPositions counts from 0 along each run of equal ids.
type DocumentPositions struct{}

func (DocumentPositions) Name() string { return "ops.DocumentPositions" }

func (DocumentPositions) Define(in adapter.Operands) (adapter.Def, error) {
	ids, err := tokenIndices(in, 0, "ids")
	if err != nil {
		return adapter.Def{}, err
	}
	length := ids.Shape[len(ids.Shape)-1]
	if length > math.MaxInt32 {
		return adapter.Def{}, fmt.Errorf("%s; its positions would not fit in int32", describe(ids))
	}
	return adapter.Def{
		Dtype: tensor.Int32, Shape: ids.Shape,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.DocumentPositions{Length: length, IDs: a.In[0], Positions: a.Out}
		},
	}, nil
}
