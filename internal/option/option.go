// Package option holds what the options of package ops set, so that packages
// built on it can read them, and add settings that users do not see.
package option

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Apply runs each option on s.
func Apply[Settings any, Option ~func(*Settings) error](s *Settings, opts []Option) error {
	for i, opt := range opts {
		if opt == nil {
			return fmt.Errorf("option %d is nil", i)
		}
		if err := opt(s); err != nil {
			return err
		}
	}
	return nil
}

// Loss is the settings of a loss.
type Loss struct {
	Scale, Cap, Smoothing, ZLoss         float64
	Ignore                               int64
	Reduction                            kernel.Reduction
	ScratchLimit                         int // 0 unless it is given
	LSE, Weights, Bias                   *adapter.Node
	Labels, TeacherBias                  *adapter.Node
	Given                                []string // the names of the options
	InPlace, Predictions, TargetGradient bool
	Shard                                Shard
	// Rewritten gives the probabilities a gradient, as they had in the native graph, and lets the linear form take them.
	Rewritten     bool
	Factor        float64 // of the result
	ColumnWeights bool    // the linear form's are [H, V]
}

// Attributes is what the settings come to for a cross-entropy.
func (l Loss) Attributes() op.Loss {
	return op.Loss{
		Scale: l.Scale, Cap: l.Cap, Smoothing: l.Smoothing, ZLoss: l.ZLoss, Reduction: l.Reduction, Factor: l.Factor,
		Ignore: l.Ignore, IgnoreGiven: slices.Contains(l.Given, "WithIgnoreIndex"),
		Weights: l.Weights != nil, LSE: l.LSE != nil, Learnt: l.Rewritten || l.TargetGradient, Predictions: l.Predictions, Shard: l.Shard,
	}
}

// Comparison is what they come to for a KL divergence.
func (l Loss) Comparison() op.Comparison {
	return op.Comparison{
		Scale: l.Scale, Reduction: l.Reduction, Labels: l.Labels != nil,
		Ignore: l.Ignore, IgnoreGiven: slices.Contains(l.Given, "WithIgnoreIndex"),
	}
}

// Shard is how package dist shards an op.
type Shard = op.Shard
