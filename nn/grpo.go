package nn

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/op"
)

// GRPOAverage says how [GRPOLoss] averages its tokens.
type GRPOAverage int

const (
	// AverageTokens is the mean over all completions' tokens: TRL's "dapo", its default, and "bnpo".
	// With the number of those as each batch's weight, an [Accumulator] extends it over several batches.
	AverageTokens GRPOAverage = iota
	// AverageSequences takes each completion's mean, and then the mean of those: TRL's "grpo".
	AverageSequences
	// AveragePositions divides the sum by sequences·tokens, whatever the mask: TRL's "dr_grpo", where
	// max_completion_length is the number of tokens.
	AveragePositions
)

// GRPOLoss is the loss of group relative policy optimisation, as in TRL. With π a token's log-probability,
// ρ the reference's, A the advantage of its completion and r = exp(π − old), it averages
//
//	−min(r·A, clip(r, 1 − Epsilon, 1 + EpsilonHigh)·A) + Beta·(exp(ρ − π) − (ρ − π) − 1)
//
// Log-probabilities are [sequences, tokens]: the negative of a cross-entropy under ops.ReduceNone. Only the policy's get a gradient.
type GRPOLoss struct {
	Advantages *Node // [sequences]
	// CompletionMask has a float type, and is 1 at the completions' tokens. Where it is 0, the other inputs may hold anything.
	CompletionMask *Node
	// Old has the log-probabilities of the policy that drew the completions. It is nil if that is the present one.
	Old *Node
	// Reference may be nil if Beta is 0.
	Reference *Node

	Beta        float64
	Epsilon     float64 // 0 stands for 0.2
	EpsilonHigh float64 // 0 stands for Epsilon
	Average     GRPOAverage
	// WeighKL multiplies the second term by r, as TRL does under use_bias_correction_kl.
	WeighKL bool
}

// Forward implements [Layer]. It takes the policy's log-probabilities.
func (l GRPOLoss) Forward(logProbs *Node) (*Node, error) {
	t := newTokenwise("nn.GRPOLoss", logProbs)
	t.check(op.Within("Beta", l.Beta, 0, math.MaxFloat32, "a finite number, 0 or more"))
	t.check(op.Within("Epsilon", l.Epsilon, 0, 1, "a number in [0, 1]"))
	t.check(op.Within("EpsilonHigh", l.EpsilonHigh, 0, math.MaxFloat32, "a finite number, 0 or more"))
	epsilon := cmp.Or(l.Epsilon, 0.2)
	terms := op.GRPOTerms{Low: 1 - epsilon, High: 1 + cmp.Or(l.EpsilonHigh, epsilon), Beta: l.Beta, WeighKL: l.WeighKL}

	old, mask := t.perToken("Old", cmp.Or(l.Old, logProbs)), t.perToken("CompletionMask", l.CompletionMask)
	reference := old // which is then not read
	if l.Beta != 0 {
		reference = t.perToken("Reference", l.Reference)
	}
	advantages := t.apply(op.Reshape{To: []int{t.sequences, 1}}, t.fixed("Advantages", l.Advantages, t.sequences))
	count, factor := l.averaging(t, mask)
	sum := t.total(t.apply(terms, t.logProbs, old, reference, advantages, mask, count))
	return t.apply(op.Scale{Factor: factor}, sum), t.err
}

// averaging gives what each token's loss is divided by, and what their sum is multiplied by.
func (l GRPOLoss) averaging(t *tokenwise, mask *Node) (count *Node, factor float64) {
	switch l.Average {
	case AverageTokens:
		return t.total(mask), 1
	case AverageSequences:
		return t.bySequence(mask, t.sequences, 1), 1 / float64(t.sequences)
	case AveragePositions:
		return mask, 1 / float64(t.sequences*t.tokens) // whose elements are 1 where they count
	default:
		t.check(fmt.Errorf("its Average is %d; want AverageTokens, AverageSequences or AveragePositions", l.Average))
		return nil, 0
	}
}
