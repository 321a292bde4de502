package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) alongLines(k lineKernel, lines kernel.Lines, x kernel.Buffer, a linesArgs) error {
	a.x = x.Device
	k.source, k.stored, k.inputs, k.emits = "lines", x.Type, 1, a.out != 0
	if a.y != 0 {
		k.inputs = 2
	}
	return launchOnLines(d, k, lines, &a, &a.partition)
}

func (d *Device) softMax(c kernel.SoftMax) error {
	k := lineKernel{name: "softMax", gathers: true, shifts: true, tiny: true}
	if c.Log {
		k.name = "logSoftMax"
	}
	return d.alongLines(k, c.Lines, c.X, linesArgs{scale: c.Scale, out: c.Y.Device})
}

func (d *Device) softMaxGrad(c kernel.SoftMaxGrad) error {
	k := lineKernel{name: "softMaxGrad", gathers: true, tiny: true}
	if c.Log {
		k.name = "logSoftMaxGrad"
	}
	return d.alongLines(k, c.Lines, c.DY, linesArgs{scale: c.Scale, y: c.Y.Device, out: c.DX.Device})
}

func (d *Device) stats(lines kernel.Lines, x, maxima, sums, lse kernel.Buffer) error {
	k := lineKernel{name: "stats", gathers: true, shifts: true}
	return d.alongLines(k, lines, x, linesArgs{scale: 1, max: maxima.Device, sum: sums.Device, result: lse.Device})
}

func (d *Device) statsGrad(c kernel.StatsGrad) error {
	return d.alongLines(lineKernel{name: "statsGrad", gathers: true}, c.Lines, c.X, linesArgs{
		out: c.DX.Device, max: c.Max.Device, sum: c.Sum.Device, dMax: c.DMax.Device, dSum: c.DSum.Device,
	})
}

func (d *Device) logSumExpGrad(c kernel.LogSumExpGrad) error {
	return d.alongLines(lineKernel{name: "logSumExpGrad"}, c.Lines, c.X, linesArgs{
		out: c.DX.Device, max: c.Max.Device, sum: c.Sum.Device, dSum: c.DY.Device,
	})
}

func (d *Device) reduce(c kernel.Reduce) error {
	const wide, tall = 128, 256
	if !c.Max && c.Outer == 1 && c.Inner >= wide && c.Length >= tall {
		return d.sumRows(c.Y, c.X)
	}
	k := lineKernel{name: "reduce", gathers: true}
	return d.alongLines(k, c.Lines, c.X, linesArgs{takesMax: flag(c.Max), wideResult: flag(c.Y.Type != c.X.Type), result: c.Y.Device})
}
