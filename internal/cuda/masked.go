package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// maskArgs mirrors Mask in masked.cu.
type maskArgs struct {
	data            uint64
	typ, step, axes int64
	sizes, strides  [kernel.MaxMaskAxes]int64
}

func maskOf(m kernel.Mask) maskArgs {
	a := maskArgs{data: m.Device, typ: int64(m.Type), step: int64(m.Step), axes: int64(m.Axes)}
	for i := range m.Axes {
		a.sizes[i], a.strides[i] = int64(m.Sizes[i]), int64(m.Strides[i])
	}
	return a
}

// maskedArgs mirrors MaskedArgs in masked.cu.
type maskedArgs struct {
	sweep             sweepArgs
	scale             float64
	queries, diagonal int64
	x, y, out         uint64
	hide, add         maskArgs
}

func (d *Device) maskedSoftMax(c kernel.MaskedSoftMax) error {
	a := maskedArgs{
		scale: c.Scale, queries: int64(c.Queries), diagonal: int64(c.Diagonal),
		x: c.X.Device, out: c.Y.Device, hide: maskOf(c.Hide), add: maskOf(c.Add),
	}
	k := sweepKernel{source: "masked", name: "causal", stored: c.X.Type, inputs: 1, gathers: true, shifts: true, emits: true, brief: true}
	if c.Hide.Present() || c.Add.Present() {
		k.name, k.brief = "masked", false
	}
	return sweep(d, k, c.Lines, &a, &a.sweep)
}

func (d *Device) maskedSoftMaxGrad(c kernel.MaskedSoftMaxGrad) error {
	a := maskedArgs{scale: c.Scale, queries: int64(c.Queries), diagonal: int64(c.Diagonal), x: c.DY.Device, y: c.Y.Device, out: c.DX.Device}
	k := sweepKernel{source: "masked", name: "maskedGrad", stored: c.DX.Type, inputs: 2, gathers: true, emits: true, brief: true}
	return sweep(d, k, c.Lines, &a, &a.sweep)
}
