package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Sampling is the settings of [Sample]. Each may be nil, or has a number for each row, which may change on every
// run. They apply in this order, each on what the last has left, as in transformers. At least one id always stays.
type Sampling struct {
	// RepetitionPenalty divides the positive logits of the ids in History, and multiplies the negative ones. 0 and 1 are off.
	RepetitionPenalty *Node
	// History is [..., n] integers. A negative one ends its row.
	History *Node
	// Temperature divides the logits, and is 1 if nil. 0 takes the likeliest id, the lower on a tie.
	Temperature *Node
	// TopK, which is integers, keeps so many of the likeliest ids, and any that tie with the last. 0 is off.
	TopK *Node
	// TopP keeps the fewest likeliest ids whose probabilities reach it. 0 and 1 are off.
	TopP *Node
	// MinP keeps the ids that are at least so many times as likely as the likeliest. 0 is off.
	MinP *Node
}

// Sampled is the results of [Sample]. Neither has a gradient.
type Sampled struct {
	// IDs is int32. A row that has NaN or +Inf, or nothing but −Inf, gives −1 and does not affect the others.
	IDs *Node
	// LogProbs is the log-softmax of the logits at those ids, before any setting. It is float32 for half types.
	LogProbs *Node
}

// Sample draws an id from the softmax of each row of logits, which is [..., classes], with no sort. seeds has
// an integer for each row: give it new ones for each run, such as consecutive numbers. A row's results
// depend only on its own logits, seed and settings. A setting out of range is an error when the graph runs.
func Sample(logits, seeds *Node, s Sampling) (r Sampled, err error) {
	sample := op.Sample{
		Temperature: s.Temperature != nil, TopK: s.TopK != nil, TopP: s.TopP != nil, MinP: s.MinP != nil,
		Penalty: s.RepetitionPenalty != nil, History: s.History != nil,
	}
	settings := given(s.Temperature, s.TopK, s.TopP, s.MinP, s.RepetitionPenalty, s.History)
	pack, err := adapter.ApplyOp(sample, append([]*Node{logits, seeds}, settings...)...)
	if err != nil {
		return r, err
	}
	shape := logits.Shape().Clone()[:logits.Shape().Dims()-1]
	if r.IDs, err = adapter.ApplyOp(op.SampledPart{Shape: shape}, pack); err != nil {
		return r, err
	}
	r.LogProbs, err = adapter.ApplyOp(op.SampledPart{Shape: shape, LogProbs: true}, pack)
	return r, err
}
