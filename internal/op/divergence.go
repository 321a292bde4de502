package op

import (
	"cmp"
	"errors"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Comparison is the attributes that the two forms of divergence share, as in [kernel.Divergence].
type Comparison struct {
	JensenShannon       bool // or else it is called KL, and Beta is 0
	Scale, Beta         float64
	Reduction           kernel.Reduction
	Labels, IgnoreGiven bool // the labels are the last operand
	Ignore              int64
}

func (o Comparison) kind() string {
	if o.JensenShannon {
		return "JSDivergence"
	}
	return "KLDivergence"
}

// on checks the attributes and the labels. A divergence counts and reduces its rows as a cross-entropy does.
func (o Comparison) on(logits adapter.Operand, in adapter.Operands, shard Shard) (*loss, error) {
	l, err := Loss{Scale: o.Scale, Ignore: o.Ignore, Reduction: o.Reduction, Shard: shard}.over(logits)
	err = cmp.Or(err, Within("logit scale", o.Scale, 1e-30, math.MaxFloat32, "a positive number"), Within("beta", o.Beta, 0, 1, "a number in [0, 1]"))
	switch {
	case err != nil:
		return nil, err
	case o.Labels:
		labels, err := indices(in, in.Len()-1, "labels")
		if err == nil {
			err = labels.Expect(labels.Dtype, l.rows)
		}
		return l, err
	case o.IgnoreGiven:
		return nil, errors.New("WithIgnoreIndex needs WithLabels")
	default:
		return l, nil
	}
}

// labels are absent if there are none.
func (o Comparison) labels(a adapter.Args) kernel.Buffer {
	if !o.Labels {
		return kernel.Buffer{}
	}
	return a.In[len(a.In)-1]
}

// Divergence compares the softmaxes of a student's logits and a teacher's, along the last axis.
type Divergence struct {
	Comparison
	InPlace bool // the student's gradient may overwrite its logits
}

func (o Divergence) Name() string { return "ops." + o.kind() }

func (o Divergence) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := alike(in, "student", "teacher")
	if err != nil {
		return adapter.Def{}, err
	}
	l, err := o.on(x, in, Shard{})
	if err != nil {
		return adapter.Def{}, err
	}
	l.problem.Loss = false // which would rule out a plan that a divergence has
	var rows rowReduction = newRowLosses(l.rows, o.Reduction)
	if o.Labels {
		rows = keptRowLosses{l}
	}
	call := func(a adapter.Args) kernel.Divergence {
		return kernel.Divergence{
			Lines: l.problem.Lines, Scale: o.Scale, Beta: o.Beta, Student: a.In[0], Teacher: a.In[1],
			Labels: o.labels(a), Ignore: o.Ignore, Norm: rows.norm(a.Out), Factor: 1,
		}
	}
	forward := func(a adapter.Args, upstream float64) kernel.Call {
		c := call(a)
		c.Loss, c.Grad, c.Factor = rows.each(a.Out), a.Grad, upstream
		return rows.reduce(c, c.Labels, a.Out)
	}
	ofStudent := adapter.Grad{Inputs: upTo(in.Len()), Output: true, Early: forward, Kernel: func(a adapter.Args) kernel.Call {
		c := call(a)
		c.Upstream, c.Grad = rows.result().In(a.Upstream), a.Grad
		return c
	}}
	ofTeacher := adapter.Grad{Of: 1, Inputs: upTo(in.Len()), Output: true, Kernel: func(a adapter.Args) kernel.Call {
		c := call(a)
		c.Upstream, c.TeacherGrad = rows.result().In(a.Upstream), a.Grad
		return c
	}}
	if o.InPlace {
		ofStudent.Over = adapter.OverInput
	}
	return adapter.Def{
		Dtype: x.Wide(), Shape: rows.shape(), Problem: l.problem, Results: []adapter.Result{rows.result()},
		Forward: func(a adapter.Args) kernel.Call { return forward(a, 0) },
		Grads:   []adapter.Grad{ofStudent, ofTeacher},
	}, nil
}
