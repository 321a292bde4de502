package dist

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/ops"
)

// LinearCrossEntropy is [ops.LinearCrossEntropy], where p cuts the logits as for [Partition.CrossEntropy].
// x has this rank's rows, and weight and any bias its classes. The backward pass all-reduces the gradient of x.
func (p Partition) LinearCrossEntropy(x, weight, labels *Node, opts ...ops.LossOption) (*Node, error) {
	x, opts, err := p.linearCrossEntropy("dist.LinearCrossEntropy", x, weight, labels, opts)
	if err != nil {
		return nil, err
	}
	return ops.LinearCrossEntropy(x, weight, labels, opts...)
}

// LinearCrossEntropyParts is [ops.LinearCrossEntropyParts], cut as for [Partition.LinearCrossEntropy]. Under a mean or
// a sum, ZLoss and Kept are those of all ranks' rows. [ops.WithPredictions] is an error if the classes are cut.
func (p Partition) LinearCrossEntropyParts(x, weight, labels *Node, opts ...ops.LossOption) (ops.LossParts, error) {
	x, opts, err := p.linearCrossEntropy("dist.LinearCrossEntropyParts", x, weight, labels, opts)
	if err != nil {
		return ops.LossParts{}, err
	}
	return ops.LinearCrossEntropyParts(x, weight, labels, opts...)
}

// linearCrossEntropy returns the arguments that shard the op.
func (p Partition) linearCrossEntropy(name string, x, weight, labels *Node, opts []ops.LossOption) (*Node, []ops.LossOption, error) {
	shape, err := p.statesFor(name, "weight", weight)
	if err != nil {
		return nil, nil, err
	}
	kind, err := kindOf(name, labels)
	if err != nil {
		return nil, nil, err
	}
	opts, err = p.lossOptions(name, x, shape, kind, opts)
	if err != nil {
		return nil, nil, err
	}
	x, err = p.forkStates(name, x)
	return x, opts, err
}

// LinearKLDivergence is [ops.LinearKLDivergence], where p cuts both models' logits as for [Partition.LinearCrossEntropy].
// The states and any labels have this rank's rows, and the weights and any biases its classes.
func (p Partition) LinearKLDivergence(student, studentWeight, teacher, teacherWeight *Node, opts ...ops.LossOption) (*Node, error) {
	states, opts, err := p.linearDivergence("dist.LinearKLDivergence", student, studentWeight, teacher, teacherWeight, 0, opts)
	if err != nil {
		return nil, err
	}
	return ops.LinearKLDivergence(states[0], studentWeight, states[1], teacherWeight, opts...)
}

// LinearJSDivergence is [ops.LinearJSDivergence], cut as for [Partition.LinearKLDivergence].
func (p Partition) LinearJSDivergence(student, studentWeight, teacher, teacherWeight *Node, beta float64, opts ...ops.LossOption) (*Node, error) {
	states, opts, err := p.linearDivergence("dist.LinearJSDivergence", student, studentWeight, teacher, teacherWeight, beta, opts)
	if err != nil {
		return nil, err
	}
	return ops.LinearJSDivergence(states[0], studentWeight, states[1], teacherWeight, beta, opts...)
}

// linearDivergence returns the student's and the teacher's states, and the options, that shard the op.
func (p Partition) linearDivergence(name string, student, studentWeight, teacher, teacherWeight *Node, beta float64, opts []ops.LossOption) (states [2]*Node, _ []ops.LossOption, err error) {
	shape, err := p.statesFor(name, "studentWeight", studentWeight)
	if err != nil {
		return states, nil, err
	}
	if _, err := p.statesFor(name, "teacherWeight", teacherWeight); err != nil {
		return states, nil, err
	}
	opts, err = p.lossOptions(name, student, shape, fmt.Sprint(beta), opts)
	if err != nil {
		return states, nil, err
	}
	for i, x := range []*Node{student, teacher} {
		states[i], err = p.forkStates(name, x)
		if err != nil {
			return states, nil, err
		}
	}
	return states, opts, nil
}

// statesFor checks this rank's part of a weight, and returns the shape of the hidden states that go with it.
func (p Partition) statesFor(op, name string, weight *Node) ([]int, error) {
	w, err := adapter.Describe(name, weight)
	if err == nil {
		err = p.check()
	}
	last, shape := len(p.shard)-1, p.Shape()
	if err == nil && (len(w.Shape) != 2 || w.Shape[0] != shape[last]) {
		err = fmt.Errorf("%s has shape %v; for logits %v, this rank wants [%d H]", name, []int(w.Shape), p, shape[last])
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", op, err)
	}
	shape[last] = w.Shape[1]
	return shape, nil
}

// forkStates has the gradient of hidden states summed over the ranks that share their rows.
func (p Partition) forkStates(op string, x *Node) (*Node, error) {
	axes := p.lastAxis()
	if len(axes) == 0 {
		return x, nil
	}
	return p.mesh.fork(op, x, axes)
}
