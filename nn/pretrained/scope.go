package pretrained

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// wiring is one run of a family's wire function. It keeps the first error, so that a family reads as a formula.
type wiring struct {
	*settings
	model  *Model
	pass   *decoder.Pass
	loader *loader // nil once the model is loaded
	err    error

	embeddings    *nn.Param
	balanceLosses []*Node // which the layers of experts leave as they are applied
}

// scope is a module, as transformers names it. Its methods make layers of the weights within it.
type scope struct {
	*wiring
	path  string
	index int // of the layer that it is in
}

// network returns the layers from ids to the last hidden states, and the one that makes logits of those.
func (w *wiring) network() (body nn.Sequential, head *nn.Linear) {
	body = w.family.wire(scope{wiring: w, path: w.family.root + "."})
	head = &nn.Linear{Weight: w.embeddings}
	if !w.Tied {
		head.Weight = scope{wiring: w}.param(headWeight, w.Vocabulary, w.Width)
	}
	return body, head
}

const headWeight = "lm_head.weight"

func (w *wiring) fail(err error) { w.err = cmp.Or(w.err, err) }

// refuse is fail for a fault in the settings. It does nothing with nil.
func (w *wiring) refuse(err error) {
	if err != nil {
		w.fail(fmt.Errorf("%s: %w", configFile, err))
	}
}

func (s scope) at(name string) scope {
	s.path += name + "."
	return s
}

func (s scope) param(name string, shape ...int) *nn.Param {
	if s.loader != nil && s.err == nil {
		s.fail(s.loader.load(s.path+name, shape))
	}
	return s.model.weights[s.path+name]
}

func (s scope) layers(name string, block func(layer scope) nn.Sequential) (all nn.Sequential) {
	for i := 0; i < s.Layers && s.err == nil; i++ {
		layer := s.at(name).at(strconv.Itoa(i))
		layer.index = i
		all = append(all, block(layer))
	}
	return all
}

func (s scope) embedding(name string) nn.Layer {
	if s.loader != nil && s.Tied {
		s.loader.tied = s.path + name + ".weight"
	}
	s.embeddings = s.param(name+".weight", s.Vocabulary, s.Width)
	lookup := nn.Sequential{&nn.Embedding{Weight: s.embeddings}, nn.Cast{To: s.pass.Dtype}}
	padding := valueOr(s.PaddingToken, s.Vocabulary)
	if padding < 0 {
		padding += s.Vocabulary
	}
	if padding < 0 || padding >= s.Vocabulary || s.pass.Attend != nil { // a pass through a cache has no gradient
		return lookup
	}
	return nn.Func(func(ids *Node) (*Node, error) {
		x, err := lookup.Forward(ids)
		if err != nil {
			return nil, err
		}
		return s.detachToken(x, ids, padding)
	})
}

// detachToken keeps the gradient from one token's embedding, as PyTorch's padding_idx does.
func (s scope) detachToken(x, ids *Node, token int) (*Node, error) {
	learns := slices.Repeat([]float32{1}, s.Vocabulary)
	learns[token] = 0
	table := gorgonia.NewConstant(tensor.New(tensor.WithShape(s.Vocabulary, 1), tensor.WithBacking(learns)), gorgonia.WithName("tokens that learn"))
	mask, maskErr := nn.Sequential{nn.Gather{Indices: ids}, nn.Cast{To: x.Dtype()}}.Forward(table)
	fixed, fixedErr := ops.Detach(x)
	if err := cmp.Or(maskErr, fixedErr); err != nil {
		return nil, err
	}
	return nn.Sequential{nn.Sub{Term: fixed}, nn.Mul{By: mask}, nn.Add{Term: fixed}}.Forward(x)
}

func (s scope) rmsNorm(name string, width int) *nn.RMSNorm {
	return &nn.RMSNorm{Weight: s.param(name+".weight", width), Epsilon: s.Epsilon}
}

func (s scope) layerNorm(name string) nn.Layer {
	return &nn.LayerNorm{Weight: s.param(name+".weight", s.Width), Bias: s.param(name+".bias", s.Width), Epsilon: s.Epsilon}
}

func (s scope) dropout(rate float64) nn.Layer { return nn.Dropout{Rate: rate, Seed: s.pass.Seed} }

func (s scope) linear(name string, in, out int, bias bool) nn.Layer {
	l := &nn.Linear{Weight: s.param(name+".weight", out, in)}
	if bias {
		l.Bias = s.param(name+".bias", out)
	}
	return s.adapted(projection{decoder.Module{Name: s.path + name, In: in, Out: out}, l})
}

// transposed is a linear layer with a bias, whose weights are [in, out].
func (s scope) transposed(name string, in, out int) nn.Layer {
	l := &nn.Linear{Weight: s.param(name+".weight", in, out), Bias: s.param(name+".bias", out), Transposed: true}
	return s.adapted(projection{decoder.Module{Name: s.path + name, In: in, Out: out}, l})
}

// adapted is a projection with what the pass adds to it.
func (s scope) adapted(p projection) nn.Layer {
	if s.loader != nil {
		s.model.projections = append(s.model.projections, p)
	}
	var layer nn.Layer = p.layer
	if lora, found := s.pass.Adapter[p.Name]; found {
		own := *lora
		own.Base, own.Dropout.Seed = p.layer, s.pass.Seed
		layer = &own
	}
	if s.pass.Project == nil {
		return layer
	}
	return nn.Func(func(x *Node) (*Node, error) {
		y, err := layer.Forward(x)
		if err != nil {
			return nil, err
		}
		return s.pass.Project(p.Module, x, y)
	})
}

// split gives a layer for each run of the outputs of whole, which is applied once to any input.
func split(whole nn.Layer, widths ...int) (parts []nn.Layer) {
	outputs := map[*Node]*Node{}
	once := nn.Func(func(x *Node) (y *Node, err error) {
		if outputs[x] == nil {
			outputs[x], err = whole.Forward(x)
		}
		return outputs[x], err
	})
	start := 0
	for _, width := range widths {
		parts = append(parts, nn.Sequential{once, nn.Slice{Axis: -1, Start: start, End: start + width}})
		start += width
	}
	return parts
}

// glu is a layer's gated feed-forward block.
func (s scope) glu(bias bool) nn.Layer {
	return nn.GLU{
		Gate: s.linear("mlp.gate_proj", s.Width, s.Hidden, bias), Up: s.linear("mlp.up_proj", s.Width, s.Hidden, bias),
		Down: s.linear("mlp.down_proj", s.Hidden, s.Width, bias), Activation: s.activation().gated,
	}
}

// activation is a function alone, and times a second argument.
type activation struct {
	plain nn.Layer
	gated func(gate, up *Node) (*Node, error)
}

var activations = map[string]activation{
	"silu": {nn.SiLU{}, ops.SwiGLU}, "swish": {nn.SiLU{}, ops.SwiGLU}, "gelu": {nn.GELU{}, ops.GeGLU},
	"gelu_new": {nn.GELUTanh{}, ops.GeGLUTanh}, "gelu_pytorch_tanh": {nn.GELUTanh{}, ops.GeGLUTanh}, "gelu_fast": {nn.GELUTanh{}, ops.GeGLUTanh},
}

func (s scope) activation() activation {
	a, known := activations[s.Activation]
	if !known {
		s.refuse(fmt.Errorf("the activation is %q; want one of %s", s.Activation, strings.Join(slices.Sorted(maps.Keys(activations)), ", ")))
	}
	return a
}
