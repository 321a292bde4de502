package cuda

import (
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// This does not compile unless the kernels have room for every axis.
var _ [kernel.MaxMaskAxes]int64 = mask{}.sizes

func maskOf(m kernel.Mask) mask {
	a := mask{data: m.Device, typ: int64(m.Type), step: int64(m.Step), axes: int64(m.Axes), start: int64(m.Start)}
	for i := range m.Axes {
		a.sizes[i], a.strides[i] = int64(m.Sizes[i]), int64(m.Strides[i])
	}
	return a
}

func lacks(what string) error {
	return fmt.Errorf("%w: %s has no GPU kernel; run this graph on the CPU", errors.ErrUnsupported, what)
}

// reduceMasks leaves m with nothing but Causal, Hide and Add, which is all that the kernels take.
func reduceMasks(m *kernel.Masks) error {
	switch {
	case m.Documents.Spans.Present():
		return lacks("WithDocuments")
	case m.Window.Queries > 0:
		return lacks("the left bound of WithWindow")
	case m.Cap != 0:
		return lacks("WithScoreCap")
	case m.Sinks.Present():
		return lacks("WithSinks")
	case m.Add.Present() && m.Bias.Present():
		return lacks("WithScoreBias beside WithAdditiveMask")
	case m.Bias.Present():
		m.Add, m.Bias = m.Bias, kernel.Mask{}
	}
	return nil
}

func (d *Device) maskedSoftMax(c kernel.MaskedSoftMax) error {
	if err := reduceMasks(&c.Masks); err != nil {
		return err
	}
	a := maskedArgs{
		scale: c.Scale, queries: int64(c.Queries), diagonal: int64(c.Diagonal),
		x: c.X.Device, out: c.Y.Device, peak: c.Peak.Device, sum: c.Sum.Device, hide: maskOf(c.Hide), add: maskOf(c.Add),
	}
	k := lineKernel{source: "masked", name: "causal", stored: c.X.Type, inputs: 1, gathers: true, shifts: true, emits: true, brief: true}
	switch {
	case !c.Y.Present():
		k.name, k.brief, k.emits = "shardStats", false, false
	case c.Sum.Present():
		k.name, k.brief, k.gathers, k.shifts = "shard", false, false, false
	case c.Hide.Present() || c.Add.Present():
		k.name, k.brief = "masked", false
	}
	return launchOnLines(d, k, c.Lines, &a, &a.partition)
}

func (d *Device) maskedSoftMaxGrad(c kernel.MaskedSoftMaxGrad) error {
	a := maskedArgs{scale: c.Scale, queries: int64(c.Queries), diagonal: int64(c.Diagonal), x: c.DY.Device, y: c.Y.Device, out: c.DX.Device, sum: c.Dot.Device}
	k := lineKernel{source: "masked", name: "maskedGrad", stored: c.DY.Type, inputs: 2, gathers: true, emits: c.DX.Present(), brief: true}
	if k.emits && c.Dot.Present() {
		k.name, k.brief, k.gathers = "shardGrad", false, false
	}
	return launchOnLines(d, k, c.Lines, &a, &a.partition)
}

func (d *Device) rebase(c kernel.Rebase) error {
	a := maskedArgs{partition: partition{lines: int64(c.Sum.Len)}, scale: c.Gain, from: c.From.Device, peak: c.To.Device, sum: c.Sum.Device}
	return launch(d, kernelOf("masked", "rebase", c.Sum.Type), oneEach(c.Sum.Len), a)
}
