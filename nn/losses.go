package nn

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/ops"
)

// CrossEntropyLoss is [ops.CrossEntropy] as a layer. Its Labels tie it to one graph.
type CrossEntropyLoss struct {
	Labels  *Node
	Options []ops.LossOption
}

// Forward implements [Layer].
func (l CrossEntropyLoss) Forward(logits *Node) (*Node, error) {
	return ops.CrossEntropy(logits, l.Labels, l.Options...)
}

// LinearCrossEntropyLoss is Output and then [CrossEntropyLoss], as one
// [ops.LinearCrossEntropy] that never holds the logits. Output alone still gives them.
type LinearCrossEntropyLoss struct {
	Output  *Linear
	Labels  *Node
	Options []ops.LossOption
}

// Forward implements [Layer].
func (l LinearCrossEntropyLoss) Forward(x *Node) (*Node, error) {
	inputs, err := l.Output.inputs(x)
	if err != nil {
		return nil, fmt.Errorf("nn.LinearCrossEntropyLoss: %w", err)
	}
	opts := slices.Clone(l.Options)
	if l.Output.Bias != nil {
		opts = append(opts, ops.WithBias(inputs[2]))
	}
	return ops.LinearCrossEntropy(x, inputs[1], l.Labels, opts...)
}

// KLDivergenceLoss is [ops.KLDivergence] as a layer. Its Teacher, which is logits, ties it to one graph.
type KLDivergenceLoss struct {
	Teacher *Node
	Options []ops.LossOption
}

// Forward implements [Layer].
func (l KLDivergenceLoss) Forward(student *Node) (*Node, error) {
	return ops.KLDivergence(student, l.Teacher, l.Options...)
}
