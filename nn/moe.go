package nn

import (
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// MoE is a mixture of experts, for x of shape [..., width]. The softmax of Gate gives
// each token a probability for each expert. The token goes through its TopK likeliest,
// and their outputs are added, each times its probability, through which the gate
// learns. No token is dropped. Expert i is Down[i](Activation(Up[i](x))).
type MoE struct {
	Gate       *Linear
	Up, Down   *SegmentLinear
	Activation Layer
	TopK       int
}

// NewMoE adds the parameters of name.gate, name.up and name.down. Activation starts as [Tanh].
func NewMoE(params *Params, name string, width, hidden, experts, topK int) (*MoE, error) {
	l := &MoE{Activation: Tanh{}, TopK: topK}
	err := op.Route{K: topK}.Check(experts)
	if err == nil {
		l.Gate, err = NewLinear(params, name+".gate", width, experts)
	}
	if err == nil {
		l.Up, err = NewSegmentLinear(params, name+".up", experts, width, hidden)
	}
	if err == nil {
		l.Down, err = NewSegmentLinear(params, name+".down", experts, hidden, width)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.NewMoE: %w", err)
	}
	return l, nil
}

// MoEParts are the results of [MoE.ForwardParts].
type MoEParts struct {
	// Output is what [MoE.Forward] returns.
	Output *Node
	// BalanceLoss is experts·Σ f·P, where f is an expert's share of the load and P
	// its mean probability. It is 1 when both are even. Add a hundredth of it to the cost.
	BalanceLoss *Node
	// Load is the number of tokens that each expert took, as int32.
	Load *Node
}

// Forward implements [Layer].
func (l *MoE) Forward(x *Node) (*Node, error) {
	parts, err := l.forward(x, false)
	return parts.Output, err
}

// ForwardParts is Forward with the load-balancing loss, and the load.
func (l *MoE) ForwardParts(x *Node) (MoEParts, error) { return l.forward(x, true) }

const moeName = "nn.MoE"

func (l *MoE) forward(x *Node, balanced bool) (parts MoEParts, err error) {
	in, err := adapter.DescribeFloat("x", x)
	if err == nil && (l == nil || len(in.Shape) == 0) {
		err = errors.New("want a layer from NewMoE, and an x of shape [..., width]")
	}
	if err != nil {
		return parts, fmt.Errorf("%s: %w", moeName, err)
	}
	width := in.Shape[len(in.Shape)-1]
	tokens := kernel.Product(in.Shape) / width
	rows, err := ops.Reshape(x, tensor.Shape{tokens, width})
	if err != nil {
		return parts, err
	}
	p, err := Sequential{l.Gate, Cast{in.Wide()}, SoftMax{}}.Forward(rows)
	if err != nil {
		return parts, err
	}
	r, err := route(moeName, p, l.TopK)
	if err != nil {
		return parts, err
	}
	outputs, err := Sequential{
		piece(op.Gather{}, r.token), l.Up.Over(r.load), l.Activation, l.Down.Over(r.load),
		piece(op.Gather{}, r.slot),
	}.Forward(rows)
	if err != nil {
		return parts, err
	}
	weights, err := Sequential{piece(op.Take{Chosen: true}, r.choice), Cast{in.Dtype}}.Forward(p)
	if err != nil {
		return parts, err
	}
	// Each token's row of weights, times the matrix of its experts' outputs.
	mix := op.MatMul{Batch: tokens, M: 1, N: width, K: l.TopK, Shape: in.Shape}
	parts.Output, err = adapter.ApplyAs(moeName, mix, weights, outputs)
	if err != nil || !balanced {
		return parts, err
	}
	parts.Load = r.load
	parts.BalanceLoss, err = balance(p, r.expert)
	return parts, err
}

// piece is an op, as a layer within the mixture. Its other operands follow the layer's input.
func piece(o adapter.Op, others ...*Node) Layer { return pieceOf(moeName, o, others...) }

// pieceOf is piece, within the layer of some name.
func pieceOf(name string, o adapter.Op, others ...*Node) Layer {
	return Func(func(x *Node) (*Node, error) { return adapter.ApplyAs(name, o, append([]*Node{x}, others...)...) })
}

// routing is the results of op.Route.
type routing struct{ expert, choice, slot, token, load *Node }

func route(name string, p *Node, k int) (routing, error) {
	r, err := adapter.ApplyAll(name, op.Route{K: k}, p)
	if err != nil {
		return routing{}, err
	}
	return routing{r[0], r[1], r[2], r[3], r[4]}, nil
}

// balance takes Σ f·P as the mean, over the chosen pairs, of their experts' P.
func balance(p, chosen *Node) (*Node, error) {
	tokens, experts, pairs := p.Shape()[0], p.Shape()[1], chosen.Shape()[0]
	return Sequential{
		piece(op.SumAlong(p.Shape(), 0)), piece(op.Scale{Factor: 1 / float64(tokens)}),
		piece(op.Take{}, chosen),
		piece(op.SumAlong(chosen.Shape(), 0)), piece(op.Scale{Factor: float64(experts) / float64(pairs)}),
	}.Forward(p)
}
