package nn

import (
	"cmp"
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// GatedMoEConfig describes a [GatedMoE].
type GatedMoEConfig struct {
	Width, Hidden, Experts, TopK int
	// Renormalize divides the probabilities of a token's experts by their sum, as Mixtral does.
	Renormalize bool
	// SharedHidden, unless it is 0, is the hidden size of one more expert, which takes every token.
	SharedHidden int
	// GateShared weighs the shared expert by a sigmoid of the token, as Qwen2-MoE does.
	GateShared bool
}

// GatedMoE is a mixture of SwiGLU experts, as in Mixtral and Qwen3, for x of shape [..., width]. The softmax
// of Router gives each token a probability p for each expert, and the token goes through its TopK likeliest:
//
//	y = Σ p[e] · Down[e](silu(Gate[e]·x) · Up[e]·x)
//
// The router works in float32 even if x is of a half type. Ties go to the lower index, and no token is
// dropped. On the CPU, a token's output has the same bits whatever the other tokens.
type GatedMoE struct {
	Router      *Linear
	GateUp      *Param        // [experts, 2·hidden, width]: each expert's rows of Gate, and then those of Up
	Down        *Param        // [experts, width, hidden]
	Shared      *SharedExpert // or nil for none
	TopK        int
	Renormalize bool
}

// SharedExpert is the expert of a [GatedMoE] that takes every token: σ(Weight(x)) · Down(silu(Gate(x)) · Up(x)).
type SharedExpert struct {
	Gate, Up, Down *Linear
	Weight         *Linear // with one output; or nil, to add the expert as it is
}

// NewGatedMoE adds parameters with the names and layouts of transformers, drawn as those of [NewLinear] are:
// name.gate.weight, name.experts.gate_up_proj and name.experts.down_proj. A shared expert adds those of
// name.shared_expert.gate_proj, .up_proj and .down_proj, and perhaps of name.shared_expert_gate. None has a bias.
func NewGatedMoE(params *Params, name string, c GatedMoEConfig) (*GatedMoE, error) {
	l := &GatedMoE{TopK: c.TopK, Renormalize: c.Renormalize}
	err := c.check()
	if err == nil {
		l.Router, err = newLinear(params, name+".gate", c.Width, c.Experts, false)
	}
	if err == nil {
		l.GateUp, err = params.add(name+".experts.gate_up_proj", uniformFor(c.Width), c.Experts, 2*c.Hidden, c.Width)
	}
	if err == nil {
		l.Down, err = params.add(name+".experts.down_proj", uniformFor(c.Hidden), c.Experts, c.Width, c.Hidden)
	}
	if err == nil && c.SharedHidden > 0 {
		l.Shared, err = newSharedExpert(params, name+".shared_expert", c)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.NewGatedMoE: %w", err)
	}
	return l, nil
}

func (c GatedMoEConfig) check() error {
	switch {
	case min(c.Width, c.Hidden, c.Experts) < 1:
		return fmt.Errorf("its Width, Hidden and Experts are %d, %d and %d; want each to be 1 or more", c.Width, c.Hidden, c.Experts)
	case c.SharedHidden < 0:
		return fmt.Errorf("SharedHidden is %d; want 0 or more", c.SharedHidden)
	case c.GateShared && c.SharedHidden == 0:
		return errors.New("GateShared is set, but SharedHidden is 0, so there is no shared expert")
	default:
		return op.Route{K: c.TopK}.Check(c.Experts)
	}
}

func newSharedExpert(params *Params, name string, c GatedMoEConfig) (s *SharedExpert, err error) {
	s = new(SharedExpert)
	s.Gate, err = newLinear(params, name+".gate_proj", c.Width, c.SharedHidden, false)
	if err == nil {
		s.Up, err = newLinear(params, name+".up_proj", c.Width, c.SharedHidden, false)
	}
	if err == nil {
		s.Down, err = newLinear(params, name+".down_proj", c.SharedHidden, c.Width, false)
	}
	if err == nil && c.GateShared {
		s.Weight, err = newLinear(params, name+"_gate", c.Width, 1, false)
	}
	return s, err
}

// Forward implements [Layer].
func (s *SharedExpert) Forward(x *Node) (*Node, error) {
	if s == nil {
		return nil, errors.New("nn.SharedExpert: the layer is nil")
	}
	gate, gateErr := s.Gate.Forward(x)
	up, upErr := s.Up.Forward(x)
	if err := cmp.Or(gateErr, upErr); err != nil {
		return nil, err
	}
	y, err := Sequential{gatedPiece(op.SwiGLU{}, up), s.Down}.Forward(gate)
	if err != nil || s.Weight == nil {
		return y, err
	}
	return Sequential{s.Weight, Sigmoid{}, gatedPiece(op.Mul{}, y)}.Forward(x)
}

// GatedMoEParts are the results of [GatedMoE.ForwardParts]. The losses are float32, or float64 if x is.
type GatedMoEParts struct {
	MoEParts
	// ZLoss is the mean square of the log-sum-exp of a token's logits, which keeps those small.
	// Add a thousandth of it to the cost.
	ZLoss *Node
}

const gatedMoEName = "nn.GatedMoE"

func gatedPiece(o adapter.Op, others ...*Node) Layer { return pieceOf(gatedMoEName, o, others...) }

// Forward implements [Layer].
func (l *GatedMoE) Forward(x *Node) (*Node, error) {
	r, err := l.route(x)
	if err != nil {
		return nil, err
	}
	return l.mix(x, r)
}

// ForwardParts is Forward with the router's losses, and the load. padding is nil, or has a bool or a
// uint8 for each token, which is true or not 0 where the token is padding. Such a token has its usual
// output, but counts for nothing in the other parts. If all are padding, those are 0.
func (l *GatedMoE) ForwardParts(x, padding *Node) (GatedMoEParts, error) {
	r, err := l.route(x)
	if err != nil {
		return GatedMoEParts{}, err
	}
	parts, err := r.statistics(padding)
	if err == nil {
		parts.Output, err = l.mix(x, r)
	}
	if err != nil {
		return GatedMoEParts{}, err
	}
	return parts, nil
}

// gatedRouting is a routing, with the logits [tokens, experts] that it was made from.
type gatedRouting struct {
	routing
	logits *Node
	topK   int
}

func (l *GatedMoE) route(x *Node) (r gatedRouting, err error) {
	in, err := adapter.DescribeFloat("x", x)
	if err == nil && (l == nil || !l.GateUp.hasRank(3) || !l.Down.hasRank(3) || len(in.Shape) == 0) {
		err = errors.New("want a layer from NewGatedMoE, and an x of shape [..., width]")
	}
	if err != nil {
		return r, fmt.Errorf("%s: %w", gatedMoEName, err)
	}
	width := in.Shape[len(in.Shape)-1]
	r.topK = l.TopK
	r.logits, err = Sequential{Reshape{tensor.Shape{kernel.Product(in.Shape) / width, width}}, l.logits(in)}.Forward(x)
	if err != nil {
		return r, fmt.Errorf("%s: %w", gatedMoEName, err)
	}
	r.routing, err = route(gatedMoEName, r.logits, l.TopK)
	return r, err
}

// logits is Router, with results in the type that x is computed in.
func (l *GatedMoE) logits(x adapter.Operand) Layer {
	return Func(func(rows *Node) (*Node, error) {
		inputs, err := l.Router.inputs(rows)
		needsNoCast := err == nil && x.Dtype != x.Wide() && l.Router.Weight.value.Dtype() == x.Dtype
		if needsNoCast && l.Router.Bias == nil && !l.Router.Transposed {
			return adapter.ApplyAs(linearName, op.RouterLogits{}, inputs...)
		}
		return Sequential{Cast{x.Wide()}, l.Router}.Forward(rows)
	})
}

func (l *GatedMoE) mix(x *Node, r gatedRouting) (*Node, error) {
	chosen := gatedPiece(op.Take{Chosen: true}, r.choice)
	weighing := Sequential{Func(rowSoftMax), chosen}
	if l.Renormalize {
		weighing = Sequential{chosen, r.byToken(), Func(rowSoftMax)}
	}
	weights, weightsErr := weighing.Forward(r.logits)
	gateUp, gateUpErr := l.GateUp.nodeFor(x)
	down, downErr := l.Down.nodeFor(x)
	if err := cmp.Or(weightsErr, gateUpErr, downErr); err != nil {
		return nil, fmt.Errorf("%s: %w", gatedMoEName, err)
	}
	y, err := adapter.ApplyAs(gatedMoEName, op.GatedExperts{}, x, gateUp, down, weights, r.slot, r.token, r.load)
	if err != nil || l.Shared == nil {
		return y, err
	}
	return Sequential{l.Shared, gatedPiece(op.Add{}, y)}.Forward(x)
}

// rowSoftMax keeps to one plan, since the choice would depend on the number of tokens, and the last bits on that.
// Under this one a GPU also sums a short row in one order, wherever in memory it begins.
func rowSoftMax(x *Node) (*Node, error) {
	p, err := ops.SoftMax(x)
	if err != nil {
		return nil, err
	}
	return p, ops.ForcePlan(p, ops.PlanOnePass)
}

// byToken gives a row for each token to a vector with a number for each pair.
func (r gatedRouting) byToken() Layer { return Reshape{tensor.Shape{r.logits.Shape()[0], r.topK}} }

// statistics are all the parts but the output.
func (r gatedRouting) statistics(padding *Node) (parts GatedMoEParts, err error) {
	tokens, experts := r.logits.Shape()[0], r.logits.Shape()[1]
	operands := []*Node{r.logits}
	parts.Load = r.load
	if padding != nil {
		operands = append(operands, padding)
		parts.Load, err = Sequential{gatedPiece(op.ExpertLoad{Tokens: tokens, Experts: experts}, padding), Func(mayGoUnused)}.Forward(r.expert)
		if err != nil {
			return parts, err
		}
	}
	weights, err := adapter.ApplyAs(gatedMoEName, op.MeanWeights{}, operands...)
	if err != nil {
		return parts, err
	}
	// mean averages each column over the tokens that are kept.
	mean := func(columns int, shape ...int) Layer {
		return gatedPiece(op.MatMul{Batch: 1, M: columns, N: 1, K: tokens, TransA: true, Shape: shape}, weights)
	}
	// This is topK·f: the share of the tokens that chose each expert.
	shares, err := Sequential{gatedPiece(op.ChoiceMask{}, r.choice), mean(experts, experts)}.Forward(r.logits)
	if err != nil {
		return parts, err
	}
	parts.BalanceLoss, err = Sequential{
		Func(rowSoftMax), mean(experts, experts), gatedPiece(op.Mul{}, shares),
		gatedPiece(op.SumAlong([]int{experts}, 0)), gatedPiece(op.Scale{Factor: float64(experts) / float64(r.topK)}),
	}.Forward(r.logits)
	if err == nil {
		parts.ZLoss, err = Sequential{gatedPiece(op.LogSumExp{Axis: 1}), gatedPiece(op.Square{}), mean(1)}.Forward(r.logits)
	}
	return parts, err
}

// mayGoUnused keeps n from being taken for a cost of the graph.
func mayGoUnused(n *Node) (*Node, error) {
	_, err := adapter.Sink(n)
	return n, err
}
