package model

import (
	"cmp"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// New returns a model with fresh weights of a type, as a rule float32.
func New(c Config, weights tensor.Dtype, seed uint64) (*GPT, error) {
	m := &GPT{Config: c, Params: nn.NewParams(weights, seed)}
	b := builder{GPT: m}
	m.build(&b)
	return m, b.err
}

// builder keeps the first error of making a layer.
type builder struct {
	*GPT
	err error
}

func (b *builder) add(l nn.Layer, err error) nn.Layer {
	b.err = cmp.Or(b.err, err)
	return l
}

func (b *builder) norm(name string) nn.Layer {
	if b.Classic {
		return b.add(nn.NewLayerNorm(b.Params, name, b.Width))
	}
	return b.add(nn.NewRMSNorm(b.Params, name, b.Width))
}

// embedding starts small, because tied to the output it gives the logits.
func (b *builder) embedding(name string, count int) *nn.Embedding {
	const deviation = 0.02
	l, err := nn.NewEmbedding(b.Params, name, count, b.Width)
	b.add(l, err)
	if err != nil {
		return nil
	}
	var factor any = deviation
	if l.Weight.Value().Dtype() == tensor.Float32 {
		factor = float32(deviation)
	}
	_, err = l.Weight.Value().MulScalar(factor, true, tensor.UseUnsafe())
	b.add(l, err)
	return l
}

func (m *GPT) embed(ids *gorgonia.Node) (*gorgonia.Node, error) {
	if m.places == nil {
		return m.Tokens.Forward(ids)
	}
	positions := make([]int, ids.Shape().TotalSize())
	for i := range positions {
		positions[i] = i % ids.Shape()[1]
	}
	table := tensor.New(tensor.WithShape(ids.Shape()...), tensor.WithBacking(positions))
	return m.embedAt(ids, gorgonia.NodeFromAny(ids.Graph(), table, gorgonia.WithName("positions")))
}

func (m *GPT) embedAt(ids, positions *gorgonia.Node) (*gorgonia.Node, error) {
	x, err := m.Tokens.Forward(ids)
	if err != nil || m.places == nil {
		return x, err
	}
	places, err := m.places.Forward(positions)
	if err != nil {
		return nil, err
	}
	return ops.Add(x, places)
}
