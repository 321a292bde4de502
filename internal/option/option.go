// Package option holds what the options of package ops set, so that packages
// built on it can read them, and add settings that users do not see.
package option

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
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

// Alignment is where the diagonal of a causal mask lies.
type Alignment int

// The alignments.
const (
	NotCausal Alignment = iota
	TopLeft
	BottomRight
)

// Mask is the settings of a masked softmax, or of attention.
type Mask struct {
	HideNode, AddNode *adapter.Node
	Alignment         Alignment
	Scale             *float64
	Shard             Shard
	// Rewritten gives the additive mask a gradient, as it had in the native graph.
	Rewritten bool
}

// Loss is the settings of a cross-entropy.
type Loss struct {
	kernel.LossParams
	ScratchLimit       int // 0 unless it is given
	LSE, Weights, Bias *adapter.Node
	Given              []string // the names of the options
	InPlace            bool
	Shard              Shard
	// Rewritten gives the probabilities a gradient, as they had in the native graph, and lets the linear form take them.
	Rewritten     bool
	Factor        float64 // of the result
	ColumnWeights bool    // the linear form's are [H, V]
}

// Shard says that an op's scores or logits are part of a larger tensor. The zero Shard does not.
type Shard struct {
	Op           string
	Whole, Start []int
	kernel.Sharding
	Collective *adapter.Collective // nil if the op does not communicate
}

// Name is the op's name in errors.
func (s Shard) Name(unsharded string) string {
	if s.Whole == nil {
		return unsharded
	}
	return s.Op
}

// Locate returns the shape of the whole tensor, and where in it a shard begins.
func (s Shard) Locate(shard []int) (whole, start []int) {
	if s.Whole == nil {
		return shard, make([]int, len(shard))
	}
	return s.Whole, s.Start
}

// String is what sets an op apart from one on another shard.
func (s Shard) String() string {
	if s.Whole == nil {
		return ""
	}
	return fmt.Sprint(" at ", s.Start, " of ", s.Whole)
}
