package generate

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
)

// body is the model up to its last hidden states, on one row that has the tokens of many sequences, and then padding.
type body struct {
	ids, positions, sequences, pages input[int]
	lengths, slots                   input[int] // of the runs of tokens with one adapter; only if it is adapted
	layout                           int        // of the adapters
	hidden                           *nn.Node
	vm                               *machine.Machine

	// The model tells these while the graph is built.
	modules []decoder.Module
	output  nn.Layer
}

func (r *runner) newBody(kind bodyKind) (b *body, err error) {
	g, sequences := gorgonia.NewGraph(), min(kind.rows, r.batch)
	b = &body{
		ids: newInput[int](g, "ids", 1, kind.rows), positions: newInput[int](g, "positions", 1, kind.rows),
		sequences: newInput[int](g, "sequences", 1, kind.rows), pages: newInput[int](g, "pages", sequences, pagesFor(min(r.context, r.cacheSize))),
		layout: r.adapters.layout,
	}
	if kind.adapted {
		b.lengths, b.slots = newInput[int](g, "lengths", sequences), newInput[int](g, "slots", sequences)
	}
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
	b.vm, err = compile(g)
	return b, err
}

// adapt adds to y, the projection of x, the low-rank term of each token's adapter.
func (b *body) adapt(r *runner, s stack, x, y *nn.Node) (*nn.Node, error) {
	product := func(name string, stacked kernel.Buffer, width int, opts ...ops.SegmentOption) nn.Func {
		spec := value.Spec{Dtype: r.computeType, Shape: []int{len(r.adapters.slots), r.adapters.rank, width}}
		weights := leaf(x.Graph(), s.Name+name, spec.Dense(stacked))
		return func(x *nn.Node) (*nn.Node, error) {
			return ops.SegmentMatMul(x, weights, b.lengths.node, append(opts, ops.WithWeightIndices(b.slots.node))...)
		}
	}
	return nn.Sequential{
		nn.Reshape{To: []int{-1, s.In}}, product(".lora_A", s.down, s.In, ops.WithColumnMajor()), product(".lora_B", s.up, s.Out),
		nn.Reshape{To: y.Shape()}, nn.Add{Term: y},
	}.Forward(x)
}

// run returns a row of hidden states for each token.
func (b *body) run(shares []share) (kernel.Buffer, error) {
	row, pagesEach := 0, b.pages.node.Shape()[1]
	for i, part := range shares {
		for j, own := range part.pages {
			b.pages.values[i*pagesEach+j] = own.number
		}
		for position := part.cached; position < part.cached+part.count; position++ {
			b.ids.values[row], b.positions.values[row], b.sequences.values[row] = part.tokens[position], position, i
			row++
		}
	}
	if b.lengths.node != nil {
		b.setSegments(shares, len(b.ids.values)-row)
	}
	for ; row < len(b.ids.values); row++ {
		b.ids.values[row], b.positions.values[row], b.sequences.values[row] = 0, 0, -1
	}
	if err := b.vm.RunAll(); err != nil {
		return kernel.Buffer{}, err
	}
	return elementsOf(b.hidden), nil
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
		b.lengths.values[last] += part.count
		b.slots.values[last] = part.slot.index
	}
	b.lengths.values[last] += padding
}
