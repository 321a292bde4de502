package ops

import (
	"errors"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// CrossEntropy returns the softmax cross-entropy of logits, of shape [..., V],
// averaged over the rows. With z the scaled logits, L their log-sum-exp, ε the
// label smoothing and λ the z-loss weight, a row with label y has the loss
//
//	L − (1 − ε)·z[y] − (ε/V)·Σz + λ·L²
//
// labels are class indices of shape [...] (int, int32 or int64), or
// probabilities with the logits' type and shape. They get no gradient, but see [WithTargetGradient].
// For half logits the loss is float32, and probabilities and class weights may be. An index
// outside [0, V), other than the ignored one, is an error when the graph runs.
func CrossEntropy(logits, labels *Node, opts ...LossOption) (*Node, error) {
	results, err := crossEntropy(logits, labels, opts, false)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// LossParts are the results of [CrossEntropyParts] and [LinearCrossEntropyParts]. Only Loss has a gradient.
type LossParts struct {
	// Loss is what [CrossEntropy] returns. It includes the z-loss.
	Loss *Node
	// ZLoss is the z-loss alone, reduced as Loss is.
	ZLoss *Node
	// LSE is each row's log-sum-exp, or 0 if the row is ignored.
	LSE *Node
	// Kept is the number of rows that are not ignored, as a scalar of the loss's type.
	// Without class weights, it is the weight that nn.Accumulator wants for a mean.
	Kept *Node
	// Likeliest is each row's likeliest class, the lowest on a tie, as int32. It is −1 if the row
	// is ignored or its softmax is NaN. It is nil without [WithPredictions].
	Likeliest *Node
	// Entropy is that of each row's softmax, in nats, or 0 if the row is ignored. It is nil without [WithPredictions].
	Entropy *Node
}

// CrossEntropyParts is [CrossEntropy] with more results, for logging and for accumulating gradients.
func CrossEntropyParts(logits, labels *Node, opts ...LossOption) (LossParts, error) {
	results, err := crossEntropy(logits, labels, opts, true)
	if err != nil {
		return LossParts{}, err
	}
	return partsOf(results)
}

// partsOf names the results of an op.Loss.
func partsOf(results []*Node) (LossParts, error) {
	parts := LossParts{Loss: results[0], ZLoss: results[1], LSE: results[2], Kept: results[3]}
	predictions := results[4:]
	if len(predictions) == 0 {
		return parts, nil
	}
	likeliest, err := adapter.ApplyAs(adapter.NameOf(parts.Loss), op.PredictedClasses{}, predictions[1])
	if err == nil {
		_, err = adapter.Sink(likeliest) // it may be left unused
	}
	if err != nil {
		return LossParts{}, err
	}
	parts.Entropy, parts.Likeliest = predictions[0], likeliest
	return parts, nil
}

// crossEntropyOptions refuses those that neither form of cross-entropy takes.
func crossEntropyOptions(opts []LossOption, parts bool) (option.Loss, op.Loss, error) {
	o, err := newLossOptions(opts)
	loss := o.Attributes()
	loss.Parts = parts
	switch {
	case err != nil:
	case o.Labels != nil || o.TeacherBias != nil:
		err = errors.New("WithLabels and WithTeacherBias apply only to divergences")
	case o.Predictions && !parts:
		err = errors.New("WithPredictions applies only to the forms that return LossParts")
	}
	return o, loss, err
}

func crossEntropy(logits, labels *Node, opts []LossOption, parts bool) ([]*Node, error) {
	o, attributes, err := crossEntropyOptions(opts, parts)
	loss := op.CrossEntropy{Loss: attributes, InPlace: o.InPlace}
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
