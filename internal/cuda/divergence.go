package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) divergence(c kernel.Divergence) error {
	a := divergenceArgs{
		scale: c.Scale, factor: c.Factor, ofTeacher: flag(c.OfTeacher), upstreamStep: flag(c.Upstream.Len > 1),
		student: c.Student.Device, teacher: c.Teacher.Device, upstream: c.Upstream.Device, loss: c.Loss.Device, grad: c.Grad.Device,
	}
	k := lineKernel{source: "divergence", name: "divergence", stored: c.Student.Type, inputs: 2, gathers: true, shifts: true, emits: c.Grad.Present()}
	return launchOnLines(d, k, c.Lines, &a, &a.partition)
}
