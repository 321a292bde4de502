package cuda

import (
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (d *Device) divergence(c kernel.Divergence) error {
	if lacks := divergenceLacks(c); lacks != "" {
		return fmt.Errorf("%w: the GPU has no kernel for a divergence %s", errors.ErrUnsupported, lacks)
	}
	grad := c.Grad
	if c.TeacherGrad.Present() {
		grad = c.TeacherGrad
	}
	a := divergenceArgs{
		scale: c.Scale, factor: c.Factor, ofTeacher: flag(c.TeacherGrad.Present()), upstreamStep: flag(c.Upstream.Len > 1),
		student: c.Student.Device, teacher: c.Teacher.Device, upstream: c.Upstream.Device, loss: c.Loss.Device, grad: grad.Device,
	}
	k := lineKernel{source: "divergence", name: "divergence", stored: c.Student.Type, inputs: 2, gathers: true, shifts: true, emits: grad.Present()}
	return launchOnLines(d, k, c.Lines, &a, &a.partition)
}

// divergenceLacks names what c asks for that the kernel cannot do, if anything.
func divergenceLacks(c kernel.Divergence) string {
	switch {
	case c.Beta != 0:
		return "with a beta other than 0"
	case c.Labels.Present():
		return "with labels"
	case c.Stats.Peaks.Present():
		return "that goes tile by tile"
	default:
		return ""
	}
}

func (d *Device) divergenceShards(c kernel.DivergenceShards) error { return kernel.Unsupported(c) }
