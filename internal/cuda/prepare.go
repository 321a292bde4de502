package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// Prepare implements kernel.Preparer. For a kernel.Map it compiles the kernel. The calls of a kernel.Fuser
// come only this way. Both it and the task are called inside Use.
func (d *Device) Prepare(op string, call kernel.Call) (kernel.Task, error) {
	if p, ok := sumPlanOf(call); ok {
		return d.prepareSum(p)
	}
	switch c := call.(type) {
	case kernel.Map:
		return d.prepareMap(c)
	case kernel.ThinProducts:
		return func() error { return d.thinProducts(c) }, nil
	case kernel.RotateHeads:
		return func() error { return d.rotateHeads(c) }, nil
	case kernel.Sequence:
		return c.PrepareOn(d, op)
	default:
		return func() error { return d.Run(op, call) }, nil
	}
}

// Takes implements kernel.Fuser.
func (d *Device) Takes(call kernel.Call) bool {
	if p, ok := sumPlanOf(call); ok {
		return d.takesSum(p)
	}
	switch c := call.(type) {
	case kernel.ThinProducts:
		return d.takesThin(c)
	case kernel.GatherGrad, kernel.RotateHeads:
		return true
	default:
		return false
	}
}
