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
		return d.prepareSequence(op, c)
	default:
		return func() error { return d.Run(op, call) }, nil
	}
}

func (d *Device) prepareSequence(op string, calls kernel.Sequence) (_ kernel.Task, err error) {
	tasks := make([]kernel.Task, len(calls))
	for i, call := range calls {
		if tasks[i], err = d.Prepare(op, call); err != nil {
			return nil, err
		}
	}
	return func() error {
		for _, task := range tasks {
			if err := task(); err != nil {
				return err
			}
		}
		return nil
	}, nil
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
