package ops

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/option"
)

// KLDivergence returns Σ p·(log p − log q) along the last axis, averaged over the rows, where p is
// the softmax of teacher and q that of student. Both are logits, of one type and shape, and both
// have gradients. For half logits the result is float32.
//
// It takes [WithReduction], [WithInPlaceBackward], which gives up the student's logits, and a positive
// [WithLogitScale]. To distil at temperature T, scale by 1/T and multiply the result by T².
// A class to which the teacher gives no probability adds nothing.
func KLDivergence(student, teacher *Node, opts ...LossOption) (*Node, error) {
	const name = "ops.KLDivergence"
	in, o, err := checkDivergence(student, teacher, opts)
	if err != nil {
		return nil, invalid(name, err)
	}
	sweep := in.Sweep(len(in.Shape) - 1)
	sweep.Writes = true
	rows := newRowLosses(in.Shape, o.Reduction)
	call := func(a adapter.Args) kernel.Divergence {
		return kernel.Divergence{Lines: sweep.Lines, Scale: o.Scale, Student: a.In[0], Teacher: a.In[1], Grad: a.Grad, Factor: 1}
	}
	forward := func(a adapter.Args, upstream float64) kernel.Call {
		c := call(a)
		c.Loss, c.Factor = rows.each(a.Out), upstream
		return rows.reduce(c, a.Out)
	}
	grad := func(of int) adapter.Grad {
		return adapter.Grad{Of: of, Inputs: []int{0, 1}, Output: true, Kernel: func(a adapter.Args) kernel.Call {
			c := call(a)
			c.Upstream, c.OfTeacher = rows.result(a.Upstream), of == 1
			return c
		}}
	}
	ofStudent := grad(0)
	if ofStudent.Early = forward; o.InPlace {
		ofStudent.Over = adapter.OverInput
	}
	return rows.apply(adapter.Def{
		Name: name, Params: fmt.Sprint(o.Scale, o.Reduction, o.InPlace), Dtype: in.Wide(), Sweep: sweep,
		Forward: func(a adapter.Args) kernel.Call { return forward(a, 0) },
		Grads:   []adapter.Grad{ofStudent, grad(1)},
	}, student, teacher)
}

func checkDivergence(student, teacher *Node, opts []LossOption) (in adapter.Operand, o option.Loss, err error) {
	if in, err = alike("student", student, "teacher", teacher); err != nil {
		return in, o, err
	}
	if _, err = in.Axis(-1); err != nil {
		return in, o, err
	}
	if o, err = newLossOptions(opts, "WithReduction", "WithInPlaceBackward", "WithLogitScale"); err != nil {
		return in, o, err
	}
	return in, o, within("logit scale", o.Scale, 1e-30, math.MaxFloat32, "a positive number")
}
