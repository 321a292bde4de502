package ops_test

import (
	"cmp"
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// rollouts are log-probabilities [sequences, tokens], of which those under a mask of 0 are NaN.
type rollouts struct {
	dt                                       tensor.Dtype
	sequences, tokens                        int
	policy, old, reference, mask, advantages []float64
}

func randomRollouts(d dice, sequences, tokens int) rollouts {
	c := rollouts{dt: d.dt, sequences: sequences, tokens: tokens, advantages: rounded(d.dt, normals(d.Rand, sequences, 1))}
	c.mask = mapped(make([]float64, sequences*tokens), func(int, float64) float64 { return truth(d.IntN(4) > 0) })
	near := func(centres []float64) []float64 {
		return rounded(d.dt, mapped(centres, func(i int, v float64) float64 {
			if c.mask[i] == 0 {
				return nan
			}
			return v + 0.3*d.NormFloat64()
		}))
	}
	c.policy = near(repeated(-2, len(c.mask)))
	c.old, c.reference = near(c.policy), near(c.policy)
	return c
}

func (c rollouts) inputs() (in []gorgonia.Value) {
	for _, values := range [][]float64{c.policy, c.old, c.reference, c.mask} {
		in = append(in, valueOf(c.dt, values, c.sequences, c.tokens))
	}
	return append(in, valueOf(c.dt, c.advantages, c.sequences))
}

func (c rollouts) verify(t *testing.T, b backend, layer func(in []*node) nn.Layer, loss float64, gradient []float64) {
	t.Helper()
	o := trial{inputs: c.inputs(), build: func(in []*node) []*node {
		for _, n := range in[1:] { // the Lisp machine refuses an unused input
			must(adapter.Sink(n))
		}
		return []*node{must(layer(in).Forward(in[0]))}
	}}.run(t, b)
	requireNear(t, "the loss", value.Compute(c.dt), floats(o.outputs[0]), []float64{loss}, 1)
	requireNear(t, "its gradient", c.dt, floats(o.grads[0]), gradient, 0)
}

func verifyDPO(t *testing.T, b backend, d dice) {
	pairs, beta := d.size(5), oneOf(d, 0, 0.5)
	c := randomRollouts(d, 2*pairs, d.size(40))
	masks := d.IntN(2) == 0
	rewards := make([]float64, c.sequences)
	for i, kept := range c.mask {
		if kept == 0 && !masks {
			c.policy[i], c.reference[i], c.mask[i] = 0, 0, 1
		}
		if c.mask[i] != 0 {
			rewards[i/c.tokens] += cmp.Or(beta, 0.1) * (c.policy[i] - c.reference[i])
		}
	}
	margin := func(sequence int) float64 { return rewards[sequence%pairs] - rewards[pairs+sequence%pairs] }
	loss := total(mapped(rewards[:pairs], func(i int, _ float64) float64 { return math.Log1p(math.Exp(-margin(i))) })) / float64(pairs)
	gradient := mapped(c.mask, func(i int, kept float64) float64 {
		sign := 1 - 2*truth(i/c.tokens < pairs)
		return kept * sign * cmp.Or(beta, 0.1) / (1 + math.Exp(margin(i/c.tokens))) / float64(pairs)
	})
	c.verify(t, b, func(in []*node) nn.Layer {
		return nn.DPOLoss{Reference: in[2], CompletionMask: map[bool]*node{true: in[3]}[masks], Beta: beta}
	}, loss, gradient)
}

func verifyGRPO(t *testing.T, b backend, d dice) {
	c := randomRollouts(d, d.size(9), d.size(40))
	l := nn.GRPOLoss{Beta: oneOf(d, 0, 0.3), EpsilonHigh: oneOf(d, 0, 0.28), Average: nn.GRPOAverage(d.IntN(3)), WeighKL: d.IntN(2) == 0}
	onPolicy := d.IntN(3) == 0
	if onPolicy {
		c.old = c.policy
	}
	var loss float64
	gradient := mapped(c.mask, func(i int, kept float64) float64 {
		if kept == 0 {
			return 0
		}
		sequence := i / c.tokens
		count := map[nn.GRPOAverage]float64{
			nn.AverageTokens:    total(c.mask),
			nn.AverageSequences: total(c.mask[sequence*c.tokens:][:c.tokens]) * float64(c.sequences),
			nn.AveragePositions: float64(len(c.mask)),
		}[l.Average]
		ratio, gap, advantage := math.Exp(c.policy[i]-c.old[i]), c.reference[i]-c.policy[i], c.advantages[sequence]
		plain, clipped := ratio*advantage, min(max(ratio, 0.8), 1+cmp.Or(l.EpsilonHigh, 0.2))*advantage
		kl, klSlope := math.Exp(gap)-gap-1, 1-math.Exp(gap)
		if l.WeighKL {
			kl, klSlope = kl*ratio, (kl+klSlope)*ratio
		}
		loss += (l.Beta*kl - min(plain, clipped)) / count
		return (l.Beta*klSlope - plain*truth(plain <= clipped)) / count
	})
	c.verify(t, b, func(in []*node) nn.Layer {
		l.Old, l.Reference, l.CompletionMask, l.Advantages = map[bool]*node{false: in[1]}[onPolicy], in[2], in[3], in[4]
		return l
	}, loss, gradient)
}

func TestPreferenceLossesOnEveryMachine(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		for seed := range 12 {
			verifyDPO(t, b, dice{seeded(seed), floatTypes[seed%2]})
			verifyGRPO(t, b, dice{seeded(seed), floatTypes[seed%2]})
		}
	})
}

func TestPreferenceLossesAgainstFiniteDifferences(t *testing.T) {
	r := seeded(1)
	inputs := append(allVaried([]gorgonia.Value{randomValue(r, tensor.Float64, 0.3, 4, 3)}),
		fixed(randomValue(r, tensor.Float64, 0.3, 4, 3)), fixed(valueOf(tensor.Float64, repeated(1, 11), 4, 3)), fixed(randomValue(r, tensor.Float64, 1, 4)))
	checkGradient(t, planned, func(in ...*node) (*node, error) {
		grpo := nn.GRPOLoss{Old: in[1], Reference: in[1], CompletionMask: in[2], Advantages: in[3], Beta: 0.5, WeighKL: true}
		return ops.Add(must(grpo.Forward(in[0])), must(nn.DPOLoss{Reference: in[1], CompletionMask: in[2]}.Forward(in[0])))
	}, nil, inputs...)
}

// The reference here has the policy's own weights, as under an adapter that is still zero.
func TestOnlyThePolicyGetsAGradient(t *testing.T) {
	onEach(t, machineBackends(), func(t *testing.T, b backend) {
		o := trial{inputs: []gorgonia.Value{valueOf(tensor.Float32, []float64{-1, -2}, 2, 1)}, build: func(in []*node) []*node {
			l := nn.DPOLoss{Reference: in[0], Beta: 1}
			return []*node{must(l.Forward(in[0])), must(l.Rewards(in[0]))}
		}}.run(t, b)
		requireClose(t, "the loss", tensor.Float32, floats(o.outputs[0]), []float64{math.Ln2})
		require.Equal(t, []float64{0, 0}, floats(o.outputs[1]))
		require.Equal(t, []float64{-0.5, 0.5}, floats(o.grads[0]))
	})
}

func TestGRPOOfARatioThatOverflows(t *testing.T) {
	c := rollouts{dt: tensor.Float32, sequences: 2, tokens: 1, policy: []float64{0, 0}, old: []float64{-200, -200}, mask: []float64{1, 1}, advantages: []float64{1, 0}}
	c.verify(t, planned, func(in []*node) nn.Layer { return nn.GRPOLoss{Old: in[1], CompletionMask: in[3], Advantages: in[4]} }, -0.6, []float64{0, 0})
}

func TestPreferenceLossesRefuseBadArguments(t *testing.T) {
	g := gorgonia.NewGraph()
	of := func(shape ...int) *node { return leaf(g, fmt.Sprint(shape), valueOf(tensor.Float32, nil, shape...)) }
	x, grpo := of(4, 3), nn.GRPOLoss{CompletionMask: of(4, 3), Advantages: of(4)}
	changed := func(change func(*nn.GRPOLoss)) error {
		l := grpo
		change(&l)
		return errorOf(l.Forward(x))
	}
	for want, err := range map[string]error{
		"nn.DPOLoss: Reference is nil":                                           errorOf(nn.DPOLoss{}.Forward(x)),
		"nn.DPOLoss: logProbs is nil":                                            errorOf(nn.DPOLoss{Reference: x}.Forward(nil)),
		"nn.DPOLoss: logProbs has 3 sequences":                                   errorOf(nn.DPOLoss{Reference: x}.Forward(of(3, 3))),
		"nn.DPOLoss: Beta is -1":                                                 errorOf(nn.DPOLoss{Reference: x, Beta: -1}.Rewards(x)),
		"nn.GRPOLoss: logProbs has shape [4]; want [sequences tokens]":           errorOf(grpo.Forward(of(4))),
		"nn.GRPOLoss: Reference is nil":                                          changed(func(l *nn.GRPOLoss) { l.Beta = 0.1 }),
		"nn.GRPOLoss: Advantages has shape [3]; for logProbs [4 3], want [4]":    changed(func(l *nn.GRPOLoss) { l.Advantages = of(3) }),
		"nn.GRPOLoss: CompletionMask is nil":                                     changed(func(l *nn.GRPOLoss) { l.CompletionMask = nil }),
		"nn.GRPOLoss: its Average is 7; want AverageTokens, AverageSequences or": changed(func(l *nn.GRPOLoss) { l.Average = 7 }),
	} {
		require.ErrorContains(t, err, want)
	}
}
