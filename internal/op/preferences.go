package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The ops of preference tuning are elementwise on a policy's log-probabilities, their first operand, which alone
// gets a gradient. The others broadcast to its shape. Package nn has checked them. Where the mask is 0, so are the results.

func ofPolicy(in adapter.Operands, mask, value, slope expr) (adapter.Def, error) {
	var e elementwise
	for i := range in.Len() {
		operand, err := in.Float(i, "an operand")
		if err != nil {
			return adapter.Def{}, err
		}
		e.operands = append(e.operands, operand)
	}
	e.shape = e.operands[0].Shape
	masked := func(x expr) expr { return where(mask, mul(mask, x), constant(0)) }
	return e.def(masked(value), masked(mul(slope, element(upstreamSource)))), nil
}

// LogRatios takes the policy's log-probabilities, the reference's and the mask, and gives their difference.
type LogRatios struct{}

func (LogRatios) Name() string { return "op.LogRatios" }

func (LogRatios) Define(in adapter.Operands) (adapter.Def, error) {
	return ofPolicy(in, element(2), sub(element(0), element(1)), constant(1))
}

// GRPOTerms gives each token's share of the GRPO loss. Its operands are the log-probabilities of the policy, of the
// old policy and of the reference, then the advantages, the mask, and a count to divide by, which is taken as at least 1.
type GRPOTerms struct {
	Low, High float64 // the ratio's bounds
	Beta      float64
	WeighKL   bool // by the ratio
}

func (GRPOTerms) Name() string { return "op.GRPOTerms" }

func (o GRPOTerms) Define(in adapter.Operands) (adapter.Def, error) {
	policy, old, reference, advantage, mask, count := element(0), element(1), element(2), element(3), element(4), element(5)
	ratio := apply(kernel.Exp, sub(policy, old))
	// The smaller of ratio·advantage and its clipped form has a bound on one side alone.
	favoured := combine(kernel.GreaterEqual, advantage, constant(0))
	bounded := where(favoured, combine(kernel.Minimum, ratio, constant(o.High)), combine(kernel.Maximum, ratio, constant(o.Low)))
	clipped := where(favoured, combine(kernel.Greater, ratio, constant(o.High)), combine(kernel.Less, ratio, constant(o.Low)))
	value := neg(mul(bounded, advantage))
	slope := where(clipped, constant(0), value)
	if o.Beta != 0 {
		gap := sub(reference, policy)
		kl, klSlope := sub(apply(kernel.Expm1, gap), gap), neg(apply(kernel.Expm1, gap))
		if o.WeighKL {
			kl, klSlope = mul(kl, ratio), neg(mul(gap, ratio))
		}
		value, slope = add(value, mul(constant(o.Beta), kl)), add(slope, mul(constant(o.Beta), klSlope))
	}
	divisor := combine(kernel.Maximum, count, constant(1))
	return ofPolicy(in, mask, div(value, divisor), div(slope, divisor))
}
