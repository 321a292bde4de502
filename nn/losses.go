package nn

import (
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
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
	weight, bias, err := l.Output.asHead(x, ops.WithBias)
	if err == nil && !l.Output.Transposed && l.Output.Weight.value.Dtype() == tensor.Float32 {
		weight, err = l.Output.Weight.Node(x.Graph()) // the op casts a master weight itself
	}
	if err != nil {
		return nil, fmt.Errorf("nn.LinearCrossEntropyLoss: %w", err)
	}
	return ops.LinearCrossEntropy(x, weight, l.Labels, slices.Concat(l.Options, bias)...)
}

// asHead gives l's parameters as a linear loss of x takes them: the weight as [out, in], and any bias as an option.
func (l *Linear) asHead(x *Node, withBias func(*Node) ops.LossOption) (weight *Node, bias []ops.LossOption, err error) {
	inputs, err := l.inputs(x)
	if err != nil {
		return nil, nil, err
	}
	weight = inputs[1]
	if l.Bias != nil {
		bias = append(bias, withBias(inputs[2]))
	}
	if l.Transposed {
		weight, err = adapter.ApplyAs(linearName, op.Swap(weight.Shape(), 0, 1), weight)
	}
	return weight, bias, err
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

// JSDivergenceLoss is [ops.JSDivergence] as a layer, like [KLDivergenceLoss].
type JSDivergenceLoss struct {
	Teacher *Node
	Beta    float64
	Options []ops.LossOption
}

// Forward implements [Layer].
func (l JSDivergenceLoss) Forward(student *Node) (*Node, error) {
	return ops.JSDivergence(student, l.Teacher, l.Beta, l.Options...)
}

// LinearDivergenceLoss is Output and then [JSDivergenceLoss] against the logits that TeacherOutput makes of
// Teacher, as one [ops.LinearJSDivergence] that holds neither. With a Beta of 0 it is [ops.LinearKLDivergence].
type LinearDivergenceLoss struct {
	Output, TeacherOutput *Linear
	Teacher               *Node // the teacher's hidden states, which tie the layer to one graph
	Beta                  float64
	Options               []ops.LossOption
}

// Forward implements [Layer].
func (l LinearDivergenceLoss) Forward(x *Node) (*Node, error) {
	weight, bias, err := l.Output.asHead(x, ops.WithBias)
	if err != nil {
		return nil, fmt.Errorf("nn.LinearDivergenceLoss: Output: %w", err)
	}
	teacherWeight, teacherBias, err := l.TeacherOutput.asHead(l.Teacher, ops.WithTeacherBias)
	if err != nil {
		return nil, fmt.Errorf("nn.LinearDivergenceLoss: TeacherOutput, on Teacher: %w", err)
	}
	opts := slices.Concat(l.Options, bias, teacherBias)
	if l.Beta == 0 {
		return ops.LinearKLDivergence(x, weight, l.Teacher, teacherWeight, opts...)
	}
	return ops.LinearJSDivergence(x, weight, l.Teacher, teacherWeight, l.Beta, opts...)
}
