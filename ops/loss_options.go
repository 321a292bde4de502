package ops

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// Reduction says how the losses of the rows are combined.
type Reduction int

const (
	// ReduceMean averages over the rows that are not ignored, and is 0 if there are none.
	ReduceMean = Reduction(kernel.ReduceMean)
	// ReduceSum adds the rows' losses.
	ReduceSum = Reduction(kernel.ReduceSum)
	// ReduceNone gives one loss per row.
	ReduceNone = Reduction(kernel.ReduceNone)
)

// LossOption changes a loss from its default.
type LossOption func(*option.Loss) error

const defaultIgnoreIndex = -100

// newLossOptions refuses any option that is not among only, unless that is empty.
func newLossOptions(opts []LossOption, only ...string) (option.Loss, error) {
	o := option.Loss{Factor: 1, Scale: 1, Ignore: defaultIgnoreIndex}
	err := option.Apply(&o, opts)
	for _, name := range o.Given {
		if err == nil && only != nil && !slices.Contains(only, name) {
			err = fmt.Errorf("%s does not apply; it takes only %s", name, strings.Join(only, ", "))
		}
	}
	return o, err
}

func lossOption(name string, set LossOption) LossOption {
	return func(o *option.Loss) error {
		o.Given = append(o.Given, name)
		return set(o)
	}
}

// WithLabelSmoothing moves a share ε of each target evenly onto all classes.
func WithLabelSmoothing(epsilon float64) LossOption {
	return lossOption("WithLabelSmoothing", func(o *option.Loss) error {
		o.Smoothing = epsilon
		return op.Within("label smoothing", epsilon, 0, 1, "a number in [0, 1]")
	})
}

// WithLogitScale multiplies the logits by scale before anything else.
func WithLogitScale(scale float64) LossOption {
	return lossOption("WithLogitScale", func(o *option.Loss) error {
		o.Scale = scale
		return op.Finite("logit scale", scale)
	})
}

// WithZLoss adds weight·L² to each row's loss, where L is its log-sum-exp.
// Class weights do not apply to this term.
func WithZLoss(weight float64) LossOption {
	return lossOption("WithZLoss", func(o *option.Loss) error {
		o.ZLoss = weight
		return op.Within("z-loss weight", weight, 0, math.MaxFloat32, "a finite number, 0 or more")
	})
}

// WithSoftCap replaces each scaled logit z by limit·tanh(z/limit). 0 means no cap.
func WithSoftCap(limit float64) LossOption {
	return lossOption("WithSoftCap", func(o *option.Loss) error {
		o.Cap = limit
		return op.Within("soft cap", limit, 0, math.MaxFloat32, "a finite number, 0 or more")
	})
}

// WithIgnoreIndex sets the label, −100 by default, of rows that have no loss
// and no gradient, whatever their logits hold.
func WithIgnoreIndex(label int) LossOption {
	return lossOption("WithIgnoreIndex", func(o *option.Loss) error {
		o.Ignore = int64(label)
		return nil
	})
}

// WithReduction replaces the default, [ReduceMean].
func WithReduction(r Reduction) LossOption {
	return lossOption("WithReduction", func(o *option.Loss) error {
		if r != ReduceMean && r != ReduceSum && r != ReduceNone {
			return fmt.Errorf("reduction is %d; want ReduceMean, ReduceSum or ReduceNone", r)
		}
		o.Reduction = kernel.Reduction(r)
		return nil
	})
}

// WithLSE supplies each row's log-sum-exp of the raw logits, which spares the
// forward pass from computing it. The logits still get their whole gradient,
// and lse gets none. It is float32 if the logits are of a half type. It cannot go with a logit scale or a soft cap.
func WithLSE(lse *Node) LossOption {
	return lossOption("WithLSE", func(o *option.Loss) error {
		o.LSE = lse
		if lse == nil {
			return errors.New("the LSE is nil")
		}
		return nil
	})
}

// WithClassWeights weighs each class's part of the target by an element of
// weights, which gets no gradient. With class labels the mean then divides by
// the total weight of the labels, and is 0 if that is 0.
func WithClassWeights(weights *Node) LossOption {
	return lossOption("WithClassWeights", func(o *option.Loss) error {
		o.Weights = weights
		if weights == nil {
			return errors.New("the class weights are nil")
		}
		return nil
	})
}

// WithInPlaceBackward writes the gradient over the logits, so that no second
// buffer of their size exists. Where anything else still needs the logits, a
// second buffer is used after all.
//
// If the logits are an input node that only the loss reads, the tensor bound to
// it is given up: bind new logits with gorgonia.Let before every run. A
// parameter with a dual value (gorgonia.BindDualValues) is never overwritten.
func WithInPlaceBackward() LossOption {
	return lossOption("WithInPlaceBackward", func(o *option.Loss) error {
		o.InPlace = true
		return nil
	})
}

// WithBias adds bias, one element for each class, to the logits of [LinearCrossEntropy],
// or to the student's in a linear divergence.
func WithBias(bias *Node) LossOption {
	return lossOption("WithBias", func(o *option.Loss) error {
		o.Bias = bias
		if bias == nil {
			return errors.New("the bias is nil")
		}
		return nil
	})
}

// WithTeacherBias is [WithBias] for the teacher's logits in a linear divergence.
func WithTeacherBias(bias *Node) LossOption {
	return lossOption("WithTeacherBias", func(o *option.Loss) error {
		o.TeacherBias = bias
		if bias == nil {
			return errors.New("the teacher's bias is nil")
		}
		return nil
	})
}

// WithLabels gives a divergence the class labels that a cross-entropy would take, one for each row.
// A row whose label is the ignore index then has no loss and no gradient, whatever it holds, and the
// mean is over the others. Any other label must be in [0, V), and has no effect.
func WithLabels(labels *Node) LossOption {
	return lossOption("WithLabels", func(o *option.Loss) error {
		o.Labels = labels
		if labels == nil {
			return errors.New("the labels are nil")
		}
		return nil
	})
}

// WithTargetGradient gives a gradient to the probabilities that [CrossEntropy] takes as labels, as PyTorch does.
func WithTargetGradient() LossOption {
	return lossOption("WithTargetGradient", func(o *option.Loss) error {
		o.TargetGradient = true
		return nil
	})
}

// WithPredictions fills in Likeliest and Entropy of [LossParts].
func WithPredictions() LossOption {
	return lossOption("WithPredictions", func(o *option.Loss) error {
		o.Predictions = true
		return nil
	})
}

// WithScratchLimit bounds the working memory of a linear loss, in bytes. For each model whose logits it
// takes, the default is 32 MiB on the CPU, and 512 MiB on a GPU, whose products want larger tiles.
func WithScratchLimit(bytes int) LossOption {
	return lossOption("WithScratchLimit", func(o *option.Loss) error {
		o.ScratchLimit = bytes
		if bytes <= 0 {
			return fmt.Errorf("the scratch limit is %d bytes; want more than 0", bytes)
		}
		return nil
	})
}
