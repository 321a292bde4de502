package op

import (
	"cmp"
	"errors"
	"fmt"
	"math"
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

// Masking says which scores an op hides, and how it changes the others. What it has of Hide, Add, Bias,
// Sinks and Documents are operands, which follow the op's own in that order. Documents is a [DocumentSpans].
type Masking struct {
	Hide, Add, Bias, Sinks, Documents bool

	Causal Alignment
	// Behind and Ahead are how many keys a query sees on each side, counting its own, or 0 for all.
	Behind, Ahead int
	Cap           float64 // or 0 for none
	Shard         Shard
}

// masks are a Masking, laid over scores of some shape.
type masks struct {
	kernel.Masks
	hideAt, addAt, biasAt, sinksAt, spansAt int // among the operands, or 0 for none
	end                                     int // of the masks among the operands
	scores, biasShape, sinksShape           []int
}

// layOut checks the masks, which are the operands from first on.
func (m Masking) layOut(in adapter.Operands, first int, scale float64, scores adapter.Operand) (l masks, err error) {
	l.scores, l.Cap, l.end = scores.Shape, m.Cap, first
	if m.Shard.Whole != nil && (m.Bias || m.Sinks || m.Documents) {
		return l, errors.New("WithScoreBias, WithSinks and WithDocuments cannot be sharded")
	}
	if m.Cap != 0 && !(math.Abs(scale/m.Cap) <= mostScaleOverCap) {
		return l, fmt.Errorf("the score cap %v is too small for the scale %v", m.Cap, scale)
	}
	if l.Bounds, err = m.bounds(scores.Shape); err != nil {
		return l, err
	}
	number := func(has bool) int {
		if !has {
			return 0
		}
		l.end++
		return l.end - 1
	}
	l.hideAt, l.addAt, l.biasAt, l.sinksAt, l.spansAt = number(m.Hide), number(m.Add), number(m.Bias), number(m.Sinks), number(m.Documents)

	var errs [5]error
	lay := func(i int, name, want string, accepts func(tensor.Dtype) bool) (b kernel.Broadcast, shape []int, err error) {
		if i == 0 {
			return b, nil, nil
		}
		mask, err := maskOf(in, i, name, want, accepts)
		if err == nil {
			b, err = m.broadcast(mask, scores.Shape)
		}
		return b, mask.Shape, err
	}
	l.Hide.Broadcast, _, errs[0] = lay(l.hideAt, "the mask", "bool, uint8 or a float type", canHide)
	l.Add.Broadcast, _, errs[1] = lay(l.addAt, "the additive mask", scores.Companions(), scores.GoesWith)
	l.Bias.Broadcast, l.biasShape, errs[2] = lay(l.biasAt, "the score bias", scores.Companions(), scores.GoesWith)
	if m.Sinks {
		errs[3] = l.layOutSinks(in, scores)
	}
	if m.Documents {
		errs[4] = l.layOutDocuments(in)
	}
	return l, cmp.Or(errs[:]...)
}

// mostScaleOverCap keeps the factor of the tanh's argument finite in float32.
const mostScaleOverCap = 1e37

func canHide(dt tensor.Dtype) bool {
	return value.TypeOf(dt) == kernel.Uint8 || value.TypeOf(dt).IsFloat()
}

func (m Masking) bounds(scores []int) (b kernel.Bounds, err error) {
	if m.Causal == NotCausal && m.Behind == 0 && m.Ahead == 0 {
		return b, nil
	}
	if len(scores) < 2 {
		return b, fmt.Errorf("a causal mask or a window needs scores of shape [..., queries, keys], not %v", scores)
	}
	queries, keys := len(scores)-2, len(scores)-1
	whole, start := m.Shard.locate(scores)
	diagonal := start[queries] - start[keys]
	if m.Causal == BottomRight {
		diagonal += whole[keys] - whole[queries]
	}
	switch {
	case m.Causal != NotCausal:
		b.Causal = kernel.Causal{Queries: scores[queries], Diagonal: diagonal}
	case m.Ahead > 0:
		b.Causal = kernel.Causal{Queries: scores[queries], Diagonal: diagonal + m.Ahead - 1}
	}
	// A window that hides nothing even from the last query is left out.
	if m.Behind > 0 && scores[queries]+diagonal > m.Behind {
		b.Window = kernel.Window{Queries: scores[queries], Diagonal: diagonal - (m.Behind - 1)}
	}
	return b, nil
}

func (l *masks) layOutSinks(in adapter.Operands, scores adapter.Operand) error {
	sinks, err := maskOf(in, l.sinksAt, "sinks", scores.Companions(), scores.GoesWith)
	if err != nil {
		return err
	}
	if len(l.scores) < 3 {
		return fmt.Errorf("sinks need scores of shape [..., heads, queries, keys], not %v", l.scores)
	}
	heads := l.scores[len(l.scores)-3]
	if !value.SameLayout(sinks.Shape, tensor.Shape{heads}) {
		return fmt.Errorf("sinks has shape %v; want [%d], one for each head", []int(sinks.Shape), heads)
	}
	l.sinksShape = padded([]int{heads, 1, 1}, len(l.scores))
	l.Sinks.Broadcast, _ = kernel.NewBroadcast(l.sinksShape, l.scores) // it has at most three axes
	return nil
}

func (l *masks) layOutDocuments(in adapter.Operands) error {
	spans, err := in.Any(l.spansAt, "the documents")
	if err != nil {
		return err
	}
	rank, batch, length := len(l.scores), spans.Shape[0], spans.Shape[1]
	switch {
	case rank < 2 || l.scores[rank-2] != l.scores[rank-1]:
		return fmt.Errorf("documents need as many queries as keys, but the scores have shape %v", l.scores)
	case length != l.scores[rank-1] || batch != 1 && (rank == 2 || batch != l.scores[0]):
		return fmt.Errorf("the ids of the documents have shape %v; want [batch seq] or [1 seq] for scores of shape %v", []int{batch, length}, l.scores)
	}
	l.Documents.Rows = l.rows().Outer / batch
	return nil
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
	operand := func(i int) kernel.Buffer {
		if i == 0 {
			return kernel.Buffer{}
		}
		return in[i]
	}
	l.Hide.Buffer, l.Add.Buffer, l.Bias.Buffer = operand(l.hideAt), operand(l.addAt), operand(l.biasAt)
	l.Sinks.Buffer, l.Documents.Spans = operand(l.sinksAt), operand(l.spansAt)
	return l.Masks
}

func (l masks) rows() kernel.Lines { return kernel.Along(l.scores, len(l.scores)-1) }

// sumToBias sums full, the gradient of the scores, to that of the bias. It overwrites full, and spare, which is as large.
func (l masks) sumToBias(full, spare, grad kernel.Buffer) kernel.Call {
	s := sumsTo(l.biasShape, l.scores)
	partial := slices.Repeat([]kernel.Buffer{spare, full}, len(s))
	return s.through(full, partial, grad)
}
