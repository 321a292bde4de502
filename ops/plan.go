package ops

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Plan is a way to find each row's maximum and sum. The softmax family and
// cross-entropy choose one by shape, type and device. All give the same results
// to within rounding. docs/plans.md has the thresholds.
type Plan int

const (
	// PlanAuto leaves the choice to the op.
	PlanAuto = Plan(kernel.Auto)
	// PlanOnePass reads a row once, and holds it in registers or on-chip memory.
	PlanOnePass = Plan(kernel.OnePass)
	// PlanOnline keeps a running maximum and sum together, and then reads the row again to write it.
	PlanOnline = Plan(kernel.Online)
	// PlanSplit shares each row among several workers or blocks.
	PlanSplit = Plan(kernel.Split)
	// PlanAcross works on many rows at once: short ones, or those along an axis that is not the last.
	PlanAcross = Plan(kernel.Across)
	// PlanThreePass finds the maximum, then the sum, and then writes the row.
	PlanThreePass = Plan(kernel.ThreePass)
)

var planNames = [...]string{
	PlanAuto: "auto", PlanOnePass: "one-pass", PlanOnline: "online", PlanSplit: "split", PlanAcross: "across", PlanThreePass: "three-pass",
}

func (p Plan) String() string {
	if p < 0 || int(p) >= len(planNames) {
		return fmt.Sprintf("Plan(%d)", int(p))
	}
	return planNames[p]
}

// PlanOf tells which plan the op that made y takes on the CPU, at the present
// GOMAXPROCS. A GPU has a method of the same name.
func PlanOf(y *Node) (Plan, error) {
	problem, err := adapter.ProblemOf(y)
	if err != nil {
		return PlanAuto, invalid("ops.PlanOf", err)
	}
	return Plan(cpu.PlanFor(*problem)), nil
}

// ForcePlan makes the op that made y take plan p from its next run on, on any
// device. Along an axis that is not the last there is only [PlanAcross], which
// [ScaledSoftMax] and the losses cannot be made to take. On a GPU, [PlanOnePass]
// is an error at run time if the row does not fit.
func ForcePlan(y *Node, p Plan) error {
	problem, err := adapter.ProblemOf(y)
	if err == nil && !problem.Allows(kernel.Plan(p)) {
		var allowed []Plan
		for other := range Plan(len(planNames)) {
			if problem.Allows(kernel.Plan(other)) {
				allowed = append(allowed, other)
			}
		}
		err = fmt.Errorf("%v cannot take plan %v; want one of %v", y.Op(), p, allowed)
	}
	if err != nil {
		return invalid("ops.ForcePlan", err)
	}
	problem.Force = kernel.Plan(p)
	return nil
}

// DisableOnline keeps every op that is now in g from choosing [PlanOnline]. They
// take three passes instead, within [PlanSplit] and [PlanAcross] too.
func DisableOnline(g *gorgonia.ExprGraph) error {
	if g == nil {
		return invalid("ops.DisableOnline", errors.New("the graph is nil"))
	}
	for _, n := range g.AllNodes() {
		if problem, err := adapter.ProblemOf(n); err == nil {
			problem.Offline = true
		}
	}
	return nil
}
