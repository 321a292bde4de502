package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// This does not compile unless the kernels have room for every axis.
var _ [kernel.MaxMaskAxes]int64 = mask{}.sizes

func maskOf(m kernel.Mask) mask {
	a := mask{data: m.Device, typ: int64(m.Type), step: int64(m.Step), axes: int64(m.Axes), start: int64(m.Start)}
	for i := range m.Axes {
		a.sizes[i], a.strides[i] = int64(m.Sizes[i]), int64(m.Strides[i])
	}
	return a
}

func newMaskedArgs(b kernel.Bounds, scale float64) maskedArgs {
	return maskedArgs{
		scale: scale, queries: int64(b.Queries), diagonal: int64(b.Diagonal), windowQueries: int64(b.Window.Queries), windowDiagonal: int64(b.Window.Diagonal),
		spans: b.Documents.Spans.Device, rowsEach: int64(b.Documents.Rows),
	}
}

func (d *Device) maskedSoftMax(c kernel.MaskedSoftMax) error {
	a := newMaskedArgs(c.Bounds, c.Scale)
	a.x, a.out, a.peak, a.sum, a.sinkShares = c.X.Device, c.Y.Device, c.Peak.Device, c.Sum.Device, c.SinkShares.Device
	a.cap, a.hide, a.add, a.bias, a.sinks = c.Cap, maskOf(c.Hide), maskOf(c.Add), maskOf(c.Bias), maskOf(c.Sinks)
	k := lineKernel{source: "masked", name: "causal", stored: c.X.Type, inputs: 1, gathers: true, shifts: true, emits: true, brief: true}
	switch {
	case !c.Y.Present():
		k.name, k.brief, k.emits = "shardStats", false, false
	case c.Sum.Present():
		k.name, k.brief, k.gathers, k.shifts = "shard", false, false, false
	case c.Hide.Present() || c.Adds() || c.Sinks.Present() || c.Cap != 0 || c.HidesLeft():
		k.name, k.brief = "masked", false
	}
	return launchOnLines(d, k, c.Lines, &a, &a.partition)
}

func (d *Device) maskedSoftMaxGrad(c kernel.MaskedSoftMaxGrad) error {
	a := newMaskedArgs(c.Bounds, c.Scale)
	a.x, a.y, a.out, a.sum = c.DY.Device, c.Y.Device, c.DX.Device, c.Dot.Device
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
