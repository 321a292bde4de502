package ops

import (
	"errors"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// CrossEntropy returns the softmax cross-entropy of logits, of shape [..., V],
// averaged over the rows. With z the scaled logits, L their log-sum-exp, ε the
// label smoothing and λ the z-loss weight, a row with label y has the loss
//
//	L − (1 − ε)·z[y] − (ε/V)·Σz + λ·L²
//
// labels are class indices of shape [...] (int, int32 or int64), or
// probabilities with the logits' type and shape. They get no gradient. For half
// logits the loss is float32, and probabilities and class weights may be. An index
// outside [0, V), other than the ignored one, is an error when the graph runs.
func CrossEntropy(logits, labels *Node, opts ...LossOption) (*Node, error) {
	results, err := crossEntropy(logits, labels, opts, false)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// LossParts are the results of [CrossEntropyParts].
type LossParts struct {
	// Loss is what [CrossEntropy] returns. It includes the z-loss.
	Loss *Node
	// ZLoss is the z-loss alone, reduced as Loss is. It has no gradient.
	ZLoss *Node
	// LSE is each row's log-sum-exp, or 0 if the row is ignored. It has no gradient.
	LSE *Node
}

// CrossEntropyParts is [CrossEntropy] with two more results, for logging, from the same pass.
func CrossEntropyParts(logits, labels *Node, opts ...LossOption) (LossParts, error) {
	results, err := crossEntropy(logits, labels, opts, true)
	if err != nil {
		return LossParts{}, err
	}
	return LossParts{Loss: results[0], ZLoss: results[1], LSE: results[2]}, nil
}

func crossEntropy(logits, labels *Node, opts []LossOption, parts bool) ([]*Node, error) {
	o, err := newLossOptions(opts)
	loss := op.CrossEntropy{Loss: o.Attributes(), InPlace: o.InPlace, Parts: parts}
	if err == nil && (o.Bias != nil || o.ScratchLimit != 0) {
		err = errors.New("WithBias and WithScratchLimit apply only to LinearCrossEntropy")
	}
	if err != nil {
		return nil, invalid(loss.Name(), err)
	}
	weights, err := widened(o.Weights, logits)
	if err != nil {
		return nil, err
	}
	return adapter.ApplyAll(loss.Name(), loss, append([]*Node{logits, labels}, given(weights, o.LSE)...)...)
}
