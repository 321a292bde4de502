package nn

import (
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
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
	err := checkTopK(topK, experts)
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

func checkTopK(topK, experts int) error {
	if topK < 1 || topK > experts {
		return fmt.Errorf("top-k is %d; want from 1 to the number of experts, %d", topK, experts)
	}
	return nil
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
	r, err := route(p, l.TopK)
	if err != nil {
		return parts, err
	}
	outputs, err := Sequential{
		picking(r.token), l.Up.Over(r.load), l.Activation, l.Down.Over(r.load),
		picking(r.slot), Reshape{tensor.Shape{tokens, l.TopK, width}},
	}.Forward(rows)
	if err != nil {
		return parts, err
	}
	weights, err := Sequential{Reshape{tensor.Shape{-1, 1}}, picking(r.choice), Cast{in.Dtype}}.Forward(p)
	if err != nil {
		return parts, err
	}
	if parts.Output, err = mix(outputs, weights, in.Shape); err != nil || !balanced {
		return parts, err
	}
	parts.Load = r.load
	parts.BalanceLoss, err = balance(p, r.expert)
	return parts, err
}

func picking(ids *Node) Layer {
	return Func(func(table *Node) (*Node, error) { return gather(moeName, table, ids) })
}

// routing is the results of kernel.Route.
type routing struct{ expert, choice, slot, token, load *Node }

func route(p *Node, k int) (r routing, err error) {
	tokens, experts := p.Shape()[0], p.Shape()[1]
	if err = checkTopK(k, experts); err == nil && tokens*experts >= 1<<31 {
		err = fmt.Errorf("%d tokens for %d experts are too many to route", tokens, experts)
	}
	if err != nil {
		return r, fmt.Errorf("%s: %w", moeName, err)
	}
	pairs := tokens * k
	pack, err := adapter.ApplyPack(adapter.Def{
		Name: moeName, Params: fmt.Sprint("top ", k), Dtype: tensor.Int32,
		Forward: func(a adapter.Args) kernel.Call {
			part := func(i int) kernel.Buffer { return a.Out.Slice(i*pairs, pairs) }
			return kernel.Route{
				Tokens: tokens, Experts: experts, K: k, Scores: a.In[0],
				Expert: part(0), Choice: part(1), Slot: part(2), Token: part(3), Load: a.Out.Slice(4*pairs, experts),
			}
		},
	}, 4*pairs+experts, p)
	for i, part := range []**Node{&r.expert, &r.choice, &r.slot, &r.token, &r.load} {
		size := pairs
		if part == &r.load {
			size = experts
		}
		if err == nil {
			*part, err = pack.Part(i*pairs, tensor.Shape{size}, false)
		}
	}
	return r, err
}

// mix adds up each token's outputs, which are [tokens, k, width], each times its weight.
func mix(outputs, weights *Node, shape tensor.Shape) (*Node, error) {
	tokens, k, width := outputs.Shape()[0], outputs.Shape()[1], outputs.Shape()[2]
	return adapter.Apply(adapter.Def{
		Name: moeName, Params: "mix", Dtype: outputs.Dtype(), Shape: shape,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.MatMul{Batch: tokens, M: 1, N: width, K: k, A: a.In[1], B: a.In[0], C: a.Out}
		},
		Grads: []adapter.Grad{
			{Of: 0, Inputs: []int{1}, Kernel: func(a adapter.Args) kernel.Call {
				return kernel.MatMul{Batch: tokens, M: k, N: width, K: 1, A: a.In[1], B: a.Upstream, C: a.Grad}
			}},
			{Of: 1, Inputs: []int{0}, Kernel: func(a adapter.Args) kernel.Call {
				return kernel.MatMul{Batch: tokens, M: 1, N: k, K: width, TransB: true, A: a.Upstream, B: a.In[0], C: a.Grad}
			}},
		},
	}, outputs, weights)
}

// balance takes Σ f·P as the mean, over the chosen pairs, of their experts' P.
func balance(p, chosen *Node) (*Node, error) {
	tokens, experts, pairs := p.Shape()[0], p.Shape()[1], chosen.Shape()[0]
	return Sequential{
		columnSums{1 / float64(tokens), tensor.Shape{experts, 1}},
		picking(chosen),
		columnSums{float64(experts) / float64(pairs), nil},
	}.Forward(p)
}

// columnSums adds the rows of a matrix, and scales the result.
type columnSums struct {
	scale float64
	shape tensor.Shape
}

func (l columnSums) Forward(x *Node) (*Node, error) {
	lines := kernel.Along(x.Shape(), 0)
	return adapter.Apply(adapter.Def{
		Name: moeName, Params: fmt.Sprint("sum ", l.scale), Dtype: x.Dtype(), Shape: l.shape,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.Sequence{kernel.Reduce{Lines: lines, X: a.In[0], Y: a.Out}, kernel.Blend{A: l.scale, X: a.Out, Out: a.Out}}
		},
		Grads: []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call {
			return kernel.Sequence{
				kernel.StridedCopy{Shape: []int{lines.Length, lines.Inner}, SrcStrides: []int{0, 1}, DstStrides: []int{lines.Inner, 1}, Src: a.Upstream, Dst: a.Grad},
				kernel.Blend{A: l.scale, X: a.Grad, Out: a.Grad},
			}
		}}},
	}, x)
}
