package op

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// KLDivergence is that of the softmax of Scale·student from the softmax of Scale·teacher, along the last axis.
type KLDivergence struct {
	Scale     float64
	Reduction kernel.Reduction
	InPlace   bool // the student's gradient may overwrite its logits
}

func (KLDivergence) Name() string { return "ops.KLDivergence" }

func (o KLDivergence) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := alike(in, "student", "teacher")
	if err != nil {
		return adapter.Def{}, err
	}
	last, err := x.Axis(-1)
	if err == nil {
		err = Within("logit scale", o.Scale, 1e-30, math.MaxFloat32, "a positive number")
	}
	if err != nil {
		return adapter.Def{}, err
	}
	problem := x.Problem(last)
	problem.Writes = true
	rows := newRowLosses(x.Shape[:last], o.Reduction)
	call := func(a adapter.Args) kernel.Divergence {
		return kernel.Divergence{Lines: problem.Lines, Scale: o.Scale, Student: a.In[0], Teacher: a.In[1], Grad: a.Grad, Factor: 1}
	}
	forward := func(a adapter.Args, upstream float64) kernel.Call {
		c := call(a)
		c.Loss, c.Factor = rows.each(a.Out), upstream
		return rows.reduce(c, a.Out)
	}
	grad := func(of int) adapter.Grad {
		return adapter.Grad{Of: of, Inputs: []int{0, 1}, Output: true, Kernel: func(a adapter.Args) kernel.Call {
			c := call(a)
			c.Upstream, c.OfTeacher = rows.result.In(a.Upstream), of == 1
			return c
		}}
	}
	ofStudent := grad(0)
	ofStudent.Early = forward
	if o.InPlace {
		ofStudent.Over = adapter.OverInput
	}
	return adapter.Def{
		Dtype: x.Wide(), Shape: rows.shape(), Problem: problem, Results: []adapter.Result{rows.result},
		Forward: func(a adapter.Args) kernel.Call { return forward(a, 0) },
		Grads:   []adapter.Grad{ofStudent, grad(1)},
	}, nil
}
