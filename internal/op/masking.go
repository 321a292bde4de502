package op

import (
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Alignment is where the diagonal of a causal mask lies.
type Alignment int

// The alignments.
const (
	NotCausal Alignment = iota
	TopLeft
	BottomRight
)

// Masking says which scores an op hides, and what it adds to them. The masks
// that it has are operands, which follow the op's own in the order Hide, Add.
type Masking struct {
	Hide, Add bool
	Causal    Alignment
	// Learnt gives the additive mask a gradient. A rewrite cannot tell a mask from a learnt bias.
	Learnt bool
	Shard  Shard
}

// masks are a Masking, laid over scores of some shape.
type masks struct {
	kernel.Masks
	hideAt, addAt    int // among the operands, or 0 for none
	scores, additive []int
}

// layOut checks the masks, which are the operands from first on.
func (m Masking) layOut(in adapter.Operands, first int, scores adapter.Operand) (l masks, err error) {
	l.scores = scores.Shape
	if l.Causal, err = m.causal(scores.Shape); err != nil {
		return l, err
	}
	next := first
	if m.Hide {
		l.hideAt = next
		next++
		hides := func(dt tensor.Dtype) bool { return value.TypeOf(dt) == kernel.Uint8 || value.TypeOf(dt).IsFloat() }
		mask, err := maskOf(in, l.hideAt, "the mask", "bool, uint8 or a float type", hides)
		if err == nil {
			l.Hide.Broadcast, err = m.broadcast(mask, scores.Shape)
		}
		if err != nil {
			return l, err
		}
	}
	if m.Add {
		l.addAt = next
		mask, err := maskOf(in, l.addAt, "the additive mask", scores.Companions(), scores.GoesWith)
		if err == nil {
			l.Add.Broadcast, err = m.broadcast(mask, scores.Shape)
		}
		if err != nil {
			return l, err
		}
		l.additive = mask.Shape
	}
	return l, nil
}

func (m Masking) causal(scores []int) (c kernel.Causal, err error) {
	if m.Causal == NotCausal {
		return c, nil
	}
	if len(scores) < 2 {
		return c, fmt.Errorf("a causal mask needs scores of shape [..., queries, keys], not %v", scores)
	}
	queries, keys := len(scores)-2, len(scores)-1
	whole, start := m.Shard.locate(scores)
	c = kernel.Causal{Queries: scores[queries], Diagonal: start[queries] - start[keys]}
	if m.Causal == BottomRight {
		c.Diagonal += whole[keys] - whole[queries]
	}
	return c, nil
}

func maskOf(in adapter.Operands, i int, name, want string, accepts func(tensor.Dtype) bool) (adapter.Operand, error) {
	mask, err := in.Any(i, name)
	if err == nil && !accepts(mask.Dtype) {
		err = fmt.Errorf("%s has type %v; want %s", name, mask.Dtype, want)
	}
	return mask, err
}

func (m Masking) broadcast(mask adapter.Operand, scores []int) (b kernel.Broadcast, err error) {
	aligned := padded(mask.Shape, len(scores))
	whole, start := m.Shard.locate(scores)
	offset := 0
	for axis, size := range aligned {
		if len(aligned) > len(scores) || size != 1 && size != scores[axis] && size != whole[axis] {
			return b, fmt.Errorf("%s has shape %v, which does not broadcast to %v", mask.Name, []int(mask.Shape), scores)
		}
		offset *= size
		if size > scores[axis] {
			offset += start[axis]
		}
	}
	b, ok := kernel.NewBroadcast(aligned, scores)
	if !ok {
		return b, fmt.Errorf("%s of shape %v is broadcast and not by turns along more than %d axes", mask.Name, []int(mask.Shape), kernel.MaxMaskAxes)
	}
	b.Start = offset
	return b, nil
}

// with gives the masks their values.
func (l masks) with(in []kernel.Buffer) kernel.Masks {
	if l.hideAt > 0 {
		l.Hide.Buffer = in[l.hideAt]
	}
	if l.addAt > 0 {
		l.Add.Buffer = in[l.addAt]
	}
	return l.Masks
}

// sumToAdditive sums full, the gradient of the scores, to that of the additive mask. It overwrites full, and spare, which is as large.
func (l masks) sumToAdditive(full, spare, grad kernel.Buffer) kernel.Call {
	s := sumsTo(l.additive, l.scores)
	partial := slices.Repeat([]kernel.Buffer{spare, full}, len(s))
	return s.through(full, partial, grad)
}
