package generate

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
)

// body is the model up to its last hidden states, on the tokens of many sequences, and then padding.
// Each token is an entry of the batch, so that splitting and merging heads moves nothing.
type body struct {
	*graph
	bodyKind
	ids, positions, sequences, pages *input[int32]
	// If it is adapted, slots has the adapter of each row on a GPU. On the CPU it has that of each run of rows, which have lengths.
	slots, lengths *input[int32]
	layout         int // of the adapters
	hidden         *nn.Node

	// The model tells these while the graph is built.
	modules []decoder.Module
	output  nn.Layer
}

func (r *runner) newBody(kind bodyKind) (b *body, err error) {
	g, sequences := newGraph(r.device), min(kind.rows, r.batch)
	b = &body{
		graph: g, bodyKind: kind, layout: r.adapters.layout,
		ids: newInput[int32](g, "ids", kind.rows, 1), positions: newInput[int32](g, "positions", kind.rows, 1),
		sequences: newInput[int32](g, "sequences", kind.rows, 1),
	}
	if kind.adapted && r.onGPU {
		b.slots = newInput[int32](g, "slots", kind.rows)
	} else if kind.adapted {
		b.lengths, b.slots = newInput[int32](g, "lengths", sequences), newInput[int32](g, "slots", sequences)
	}
	b.pages = newInput[int32](g, "pages", sequences, pagesFor(min(r.context, r.cacheSize))) // last, since a step needs only its first rows
	places := ops.Places{Positions: b.positions.node, Sequences: b.sequences.node, Pages: b.pages.node}
	b.hidden, err = r.model.Logits(b.ids.node, pretrained.WithComputeDtype(r.computeType), func(p *decoder.Pass) error {
		p.Positions = places.Positions
		p.Attend = func(a decoder.Attention, q, k, v *nn.Node) (*nn.Node, error) {
			return ops.CachedAttention(q, k, v, r.caches[a.Layer], places, ops.WithScale(a.Scale), ops.WithWindow(a.Window-1, 0))
		}
		p.Project = func(m decoder.Module, x, y *nn.Node) (*nn.Node, error) {
			b.modules = append(b.modules, m)
			if s, targeted := r.adapters.stacks[m.Name]; targeted && kind.adapted {
				return b.adapt(r, s, x, y)
			}
			return y, nil
		}
		p.Head = func(hidden *nn.Node, head nn.Layer) (*nn.Node, error) {
			b.output = head
			return hidden, nil
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return b, g.compile(b.hidden)
}

// adapt adds to y, the projection of x, the low-rank term of each token's adapter.
func (b *body) adapt(r *runner, s stack, x, y *nn.Node) (*nn.Node, error) {
	matrices := func(name string, stacked kernel.Buffer, width int) *nn.Node {
		return b.leaf(s.Name+name, r.computeType, []int{len(r.adapters.slots), r.adapters.rank, width}, func() kernel.Buffer { return stacked })
	}
	down, up := matrices(".lora_A", s.down, s.In), matrices(".lora_B", s.up, s.Out)
	if r.onGPU { // where the projection's own kernels do it
		return adapter.ApplyOp(op.LowRank{}, y, x, down, up, b.slots.node)
	}
	product := func(weights *nn.Node, opts ...ops.SegmentOption) nn.Func {
		return func(x *nn.Node) (*nn.Node, error) {
			return ops.SegmentMatMul(x, weights, b.lengths.node, append(opts, ops.WithWeightIndices(b.slots.node))...)
		}
	}
	return nn.Sequential{
		nn.Reshape{To: []int{-1, s.In}}, product(down, ops.WithColumnMajor()), product(up), nn.Reshape{To: y.Shape()}, nn.Add{Term: y},
	}.Forward(x)
}

// start has the device compute a row of hidden states for each token.
func (b *body) start(shares []share) error {
	row, pagesEach := 0, len(b.pages.values)/b.pages.node.Shape()[0]
	for i, part := range shares {
		for j, own := range part.pages {
			b.pages.values[i*pagesEach+j] = int32(own.number)
		}
		for position := part.cached; position < part.cached+part.count; position++ {
			b.ids.values[row], b.positions.values[row], b.sequences.values[row] = int32(part.tokens[position]), int32(position), int32(i)
			row++
		}
	}
	if b.lengths != nil {
		b.setSegments(shares, b.rows-row)
	} else if b.slots != nil {
		b.setSlots(shares)
	}
	for ; row < b.rows; row++ {
		b.ids.values[row], b.positions.values[row], b.sequences.values[row] = 0, 0, -1
	}
	if err := b.upload(0, b.pages.offsetOf(len(shares)*pagesEach)); err != nil {
		return err
	}
	return b.Start()
}

func (b *body) setSlots(shares []share) {
	rest := b.slots.values
	for _, part := range shares {
		for i := range part.count {
			rest[i] = int32(part.slot.index)
		}
		rest = rest[part.count:]
	}
	clear(rest)
}

// setSegments gives the padding the adapter before it, whose weights are read anyway.
func (b *body) setSegments(shares []share, padding int) {
	clear(b.lengths.values)
	clear(b.slots.values)
	last := 0
	for i, part := range shares {
		if i > 0 && part.slot != shares[i-1].slot {
			last++
		}
		b.lengths.values[last] += int32(part.count)
		b.slots.values[last] = int32(part.slot.index)
	}
	b.lengths.values[last] += int32(padding)
}
