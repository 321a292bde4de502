package nn

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// DPOLoss is the loss of direct preference optimisation, as in TRL: the mean over the pairs of
//
//	−log σ(β·((π − ρ)[chosen] − (π − ρ)[rejected]))
//
// where π and ρ are the policy's and the reference's log-probabilities, summed over an answer.
// Both are given for each token, as [2·pairs, tokens]: first all the chosen answers, then the rejected in the same order.
// They are the negative of a cross-entropy under ops.ReduceNone. Only the policy's get a gradient.
type DPOLoss struct {
	Reference *Node
	// CompletionMask has a float type, and is 1 at the answers' tokens and 0 elsewhere. It may
	// be nil if all other tokens have log-probability 0, as ignored rows of a cross-entropy do.
	CompletionMask *Node
	Beta           float64 // 0 stands for 0.1
}

// Forward implements [Layer]. It takes the policy's log-probabilities.
func (l DPOLoss) Forward(logProbs *Node) (*Node, error) {
	t := newTokenwise("nn.DPOLoss", logProbs)
	rewards, pairs := l.rewards(t), t.sequences/2
	chosen := t.apply(op.Slice{Start: 0, End: pairs}, rewards)
	rejected := t.apply(op.Slice{Start: pairs, End: 2 * pairs}, rewards)
	losses := t.apply(op.Softplus{}, t.apply(op.Sub{}, rejected, chosen))
	return t.apply(op.Scale{Factor: 1 / float64(pairs)}, t.total(losses)), t.err
}

// Rewards returns β·(π − ρ) of each answer, as [2·pairs], for logging. A pair is ranked rightly if its chosen answer's is the larger.
func (l DPOLoss) Rewards(logProbs *Node) (*Node, error) {
	t := newTokenwise("nn.DPOLoss", logProbs)
	rewards := l.rewards(t)
	if t.err == nil {
		_, t.err = adapter.Sink(rewards) // so that they may be left unused
	}
	return rewards, t.err
}

func (l DPOLoss) rewards(t *tokenwise) *Node {
	t.check(op.Within("Beta", l.Beta, 0, math.MaxFloat32, "a positive number, or 0 for the default"))
	if t.sequences%2 != 0 {
		t.check(fmt.Errorf("logProbs has %d sequences; want the chosen answers and then as many rejected ones", t.sequences))
	}
	reference := t.perToken("Reference", l.Reference)
	var ratios *Node
	if l.CompletionMask == nil {
		ratios = t.apply(op.Sub{}, t.logProbs, reference)
	} else {
		ratios = t.apply(op.LogRatios{}, t.logProbs, reference, t.perToken("CompletionMask", l.CompletionMask))
	}
	return t.apply(op.Scale{Factor: cmp.Or(l.Beta, 0.1)}, t.bySequence(ratios, t.sequences))
}
