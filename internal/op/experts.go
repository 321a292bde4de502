package op

import (
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// GatedExperts is a [kernel.GatedExperts]. Its operands are x [..., width], the stacks GateUp and Down,
// a weight for each pair, and Slot, Token and Load of a [Route].
type GatedExperts struct{}

func (GatedExperts) Name() string { return "op.GatedExperts" }

func (o GatedExperts) Define(in adapter.Operands) (adapter.Def, error) {
	x, down, err := o.checkMatrices(in)
	if err != nil {
		return adapter.Def{}, err
	}
	pairs, err := o.checkRouting(in, x, down.Shape[0])
	if err != nil {
		return adapter.Def{}, err
	}
	width, hidden := down.Shape[1], down.Shape[2]
	forward := func(a adapter.Args) kernel.GatedExperts {
		return kernel.GatedExperts{
			Tokens: kernel.Product(x.Shape) / width, Width: width, Hidden: hidden, Y: a.Out, Saved: a.Saved,
			X: a.In[0], GateUp: a.In[1], Down: a.In[2], Weights: a.In[3], Slot: a.In[4], Token: a.In[5], Load: a.In[6],
		}
	}
	return adapter.Def{
		Dtype: x.Dtype, Shape: x.Shape, Saves: pairs * 2 * hidden, SavesRounded: true, Joint: true,
		Forward: func(a adapter.Args) kernel.Call { return forward(a) },
		Grads: gradsOfFirst(4, adapter.Grad{Inputs: upTo(in.Len()), Output: true, Kernel: func(a adapter.Args) kernel.Call {
			return kernel.GatedExpertsGrad{
				GatedExperts: forward(a), DY: a.Upstream,
				DX: a.Grads[0], DGateUp: a.Grads[1], DDown: a.Grads[2], DWeights: a.Grads[3],
			}
		}}),
	}, nil
}

func (GatedExperts) checkMatrices(in adapter.Operands) (x, down adapter.Operand, err error) {
	x, last, xErr := alongAxis(in, -1)
	gateUp, gateUpErr := in.Float(1, "GateUp")
	down, downErr := in.Float(2, "Down")
	if err := cmp.Or(xErr, gateUpErr, downErr); err != nil {
		return x, down, err
	}
	width := x.Shape[last]
	fits := len(down.Shape) == 3 && down.Shape[1] == width && slices.Equal(gateUp.Shape, []int{down.Shape[0], 2 * down.Shape[2], width})
	if !fits || !multiplies(x, gateUp) || !multiplies(x, down) {
		err = fmt.Errorf("%s, %s and %s; want [... width], [experts 2·hidden width] and [experts width hidden], %s",
			describe(x), describe(gateUp), describe(down), factorTypes)
	}
	return x, down, err
}

func (GatedExperts) checkRouting(in adapter.Operands, x adapter.Operand, experts int) (pairs int, err error) {
	weights, err := in.Float(3, "weights")
	if err != nil {
		return 0, err
	}
	if weights.Dtype != x.Wide() {
		return 0, fmt.Errorf("%s; want %v", describe(weights), x.Wide())
	}
	pairs = kernel.Product(weights.Shape)
	for i, name := range []string{"slot", "token", "load"} {
		vector, err := in.Any(4+i, name)
		if err == nil {
			err = vector.Expect(tensor.Int32, tensor.Shape{[]int{pairs, pairs, experts}[i]})
		}
		if err != nil {
			return 0, err
		}
	}
	return pairs, nil
}

// RouterLogits is a [Linear] of x [tokens, width] and weights of the same half type, whose sums stay in float32.
// Their gradient is rounded to that type, so that all three products run on tensor cores.
type RouterLogits struct{}

func (RouterLogits) Name() string { return "op.RouterLogits" }

func (RouterLogits) Define(in adapter.Operands) (adapter.Def, error) {
	linear, err := Linear{}.Define(in)
	if err != nil {
		return adapter.Def{}, err
	}
	backward := func(a adapter.Args) kernel.Call {
		return withScratch(a.In[0].Type, []int{a.Upstream.Len}, func(rounded []kernel.Buffer) kernel.Call {
			calls := kernel.Sequence{kernel.Cast{Src: a.Upstream, Dst: rounded[0]}}
			for i, grad := range a.Grads {
				if grad.Present() {
					calls = append(calls, linear.Grads[i].Kernel(adapter.Args{In: a.In, Upstream: rounded[0], Grad: grad}))
				}
			}
			return calls
		})
	}
	return adapter.Def{
		Dtype: tensor.Float32, Shape: linear.Shape, Forward: linear.Forward, Joint: true,
		Grads: gradsOfFirst(2, adapter.Grad{Inputs: upTo(2), Kernel: backward}),
	}, nil
}

// ChoiceMask has the type and shape of its first operand, the scores of a [Route]. It is 1 at each Choice, its second, and 0 elsewhere.
type ChoiceMask struct{}

func (ChoiceMask) Name() string { return "op.ChoiceMask" }

func (ChoiceMask) Define(in adapter.Operands) (adapter.Def, error) {
	scores, scoresErr := in.Float(0, "scores")
	_, choiceErr := indices(in, 1, "choice")
	return adapter.Def{
		Dtype: scores.Dtype, Shape: scores.Shape,
		Forward: func(a adapter.Args) kernel.Call {
			return withScratch(a.Out.Type, []int{a.In[1].Len}, func(ones []kernel.Buffer) kernel.Call {
				return kernel.Sequence{kernel.Fill{Dst: ones[0], Value: 1}, amongZeros(a.Out, a.In[1], ones[0])}
			})
		},
	}, cmp.Or(scoresErr, choiceErr)
}

// ExpertLoad is a [kernel.ExpertLoad]. Its operands are Expert of a [Route], and the padding.
type ExpertLoad struct{ Tokens, Experts int }

func (ExpertLoad) Name() string { return "op.ExpertLoad" }

func (o ExpertLoad) Define(in adapter.Operands) (adapter.Def, error) {
	return adapter.Def{
		Dtype: tensor.Int32, Shape: tensor.Shape{o.Experts},
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.ExpertLoad{Expert: a.In[0], Padding: a.In[1], Load: a.Out}
		},
	}, checkPadding(in, 1, o.Tokens)
}

// MeanWeights is a [kernel.MeanWeights] for the rows of its first operand, of which it takes only the type.
// The padding is its second, if it has one.
type MeanWeights struct{}

func (MeanWeights) Name() string { return "op.MeanWeights" }

func (MeanWeights) Define(in adapter.Operands) (adapter.Def, error) {
	x, _, err := alongAxis(in, 0)
	if err == nil && in.Len() > 1 {
		err = checkPadding(in, 1, x.Shape[0])
	}
	if err != nil {
		return adapter.Def{}, err
	}
	return adapter.Def{
		Dtype: x.Wide(), Shape: tensor.Shape{x.Shape[0]},
		Forward: func(a adapter.Args) kernel.Call { return kernel.MeanWeights{Padding: optional(a.In, 1), Y: a.Out} },
	}, nil
}

func checkPadding(in adapter.Operands, i, tokens int) error {
	padding, err := in.Any(i, "padding")
	if err == nil && (value.TypeOf(padding.Dtype) != kernel.Uint8 || kernel.Product(padding.Shape) != tokens) {
		err = fmt.Errorf("%s; want a bool or a uint8 for each of %d tokens", describe(padding), tokens)
	}
	return err
}
