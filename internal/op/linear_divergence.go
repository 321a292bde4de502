package op

import (
	"cmp"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/linearloss"
)

// LinearDivergence is the [Divergence] of two models' logits, which it never holds whole. Its operands are the student's x and
// weight, then the teacher's, and then those that there are of the student's bias, the teacher's bias and the labels.
type LinearDivergence struct {
	Comparison
	Bias, TeacherBias bool
	ScratchLimit      int // or 0 for the device's default
	Shard             Shard
}

func (o LinearDivergence) Name() string { return o.Shard.name("ops.Linear" + o.kind()) }

func (o LinearDivergence) heads() (student, teacher head) {
	student, teacher = head{xAt: 0, weightAt: 1}, head{xAt: 2, weightAt: 3}
	next := 4
	if o.Bias {
		student.biasAt = next
		next++
	}
	if o.TeacherBias {
		teacher.biasAt = next
	}
	return student, teacher
}

func (o LinearDivergence) Define(in adapter.Operands) (adapter.Def, error) {
	student, teacher := o.heads()
	logits, studentSizes, studentErr := student.check(in, "student", "studentWeight", "the bias")
	targets, teacherSizes, teacherErr := teacher.check(in, "teacher", "teacherWeight", "the teacher's bias")
	if err := cmp.Or(studentErr, teacherErr); err != nil {
		return adapter.Def{}, err
	}
	if logits.Dtype != targets.Dtype || !slices.Equal(logits.Shape, targets.Shape) {
		return adapter.Def{}, fmt.Errorf("the student's logits would be %v %v and the teacher's %v %v; want one type and shape",
			logits.Dtype, []int(logits.Shape), targets.Dtype, []int(targets.Shape))
	}
	l, err := o.on(logits, in, o.Shard)
	if err != nil {
		return adapter.Def{}, err
	}
	sizes := l.linearSizes(o.ScratchLimit, studentSizes, teacherSizes)
	if err := sizes.Check(); err != nil {
		return adapter.Def{}, err
	}
	call := func(a adapter.Args, constant float64) kernel.Call {
		c := l.linearCall(a, constant, sizes, o.Shard, student, teacher)
		c.Labels = o.labels(a)
		return linearloss.Divergence{Beta: o.Beta, Stats: a.Out.From(l.StateLen())}.Procedure(c)
	}
	def := l.linearDef(in, append(student.operands(), teacher.operands()...), call)
	def.Dtype, def.Shape = logits.Wide(), tensor.Shape{l.StateLen() + kernel.DivergenceStatsLen(l.Rows)}
	def.Results, def.Collective = l.results(1), o.Shard.Collective
	return def, nil
}
