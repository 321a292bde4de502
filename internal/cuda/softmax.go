package cuda

import (
	"strings"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// linesArgs mirrors LinesArgs in lines.cu.
type linesArgs struct {
	sweep                        sweepArgs
	scale                        float64
	variant                      int64
	x, y, out                    uint64
	max, sum, result, dMax, dSum uint64
}

// gathering is what a kernel takes from a line before it emits.
type gathering int

const (
	nothing gathering = iota
	aSum
	aShiftedSum
)

func (d *Device) alongLines(name string, lines kernel.Lines, x kernel.Buffer, gathers gathering, a linesArgs) error {
	a.x = x.Device
	k := sweepKernel{source: "lines", name: name, stored: x.Type, inputs: 1, gathers: gathers != nothing, shifts: gathers == aShiftedSum, emits: a.out != 0}
	k.tiny = strings.Contains(strings.ToLower(name), "softmax")
	if a.y != 0 {
		k.inputs = 2
	}
	return sweep(d, k, lines, &a, &a.sweep)
}

func (d *Device) softMax(c kernel.SoftMax) error {
	name := "softMax"
	if c.Log {
		name = "logSoftMax"
	}
	return d.alongLines(name, c.Lines, c.X, aShiftedSum, linesArgs{scale: c.Scale, out: c.Y.Device})
}

func (d *Device) softMaxGrad(c kernel.SoftMaxGrad) error {
	name := "softMaxGrad"
	if c.Log {
		name = "logSoftMaxGrad"
	}
	return d.alongLines(name, c.Lines, c.DY, aSum, linesArgs{scale: c.Scale, y: c.Y.Device, out: c.DX.Device})
}

func (d *Device) stats(lines kernel.Lines, x, maxima, sums, lse kernel.Buffer) error {
	return d.alongLines("stats", lines, x, aShiftedSum, linesArgs{scale: 1, max: maxima.Device, sum: sums.Device, result: lse.Device})
}

func (d *Device) statsGrad(c kernel.StatsGrad) error {
	return d.alongLines("statsGrad", c.Lines, c.X, aSum, linesArgs{
		out: c.DX.Device, max: c.Max.Device, sum: c.Sum.Device, dMax: c.DMax.Device, dSum: c.DSum.Device,
	})
}

func (d *Device) logSumExpGrad(c kernel.LogSumExpGrad) error {
	return d.alongLines("logSumExpGrad", c.Lines, c.X, nothing, linesArgs{
		out: c.DX.Device, max: c.Max.Device, sum: c.Sum.Device, dSum: c.DY.Device,
	})
}

func (d *Device) reduce(c kernel.Reduce) error {
	const wide, tall = 128, 256
	if !c.Max && c.Outer == 1 && c.Inner >= wide && c.Length >= tall {
		return d.sumRows(c.Y, c.X)
	}
	return d.alongLines("reduce", c.Lines, c.X, aSum, linesArgs{variant: flag(c.Max) + 2*flag(c.Y.Type != c.X.Type), result: c.Y.Device})
}
