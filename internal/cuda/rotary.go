package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) rotate(c kernel.Rotate) error {
	packed := kernel.HeadStrides{Batch: c.Width}
	return d.rotateHeads(kernel.RotateHeads{Rotate: c, Batch: c.X.Len / c.Width, Heads: 1, Length: 1, XStrides: packed, YStrides: packed})
}

func (d *Device) rotateHeads(c kernel.RotateHeads) error {
	strides := func(s kernel.HeadStrides) [3]int64 { return [3]int64{int64(s.Batch), int64(s.Head), int64(s.Position)} }
	run := 1 // a length that is whole vectors only if the pairs and what is kept both are
	if c.Kept%2 == 0 && inVectors(c.Kept/2, []kernel.Buffer{c.X}) {
		run = c.Pairs()
	}
	k, n := widthFor("rotary", "rotate", run, c.X, c.Y, c.Cosines, c.Sines)
	rows, sequences := c.Batch*c.Heads*c.Length, max(c.Sequences, 1)
	return launch(d, k, oneEach(rows*kernel.CeilDiv(c.Width, 2*n)), rotateArgs{
		rows: int64(rows), width: int64(c.Width), pairs: int64(c.Pairs()), interleaved: flag(c.Interleaved), back: flag(c.Back),
		rowsEach: int64(rows / sequences), positions: int64(c.Cosines.Len / c.Width / sequences),
		heads: int64(c.Heads), length: int64(c.Length), xStrides: strides(c.XStrides), yStrides: strides(c.YStrides),
		x: c.X.Device, cosines: c.Cosines.Device, sines: c.Sines.Device, y: c.Y.Device,
	})
}

func (d *Device) rotaryAngles(op string, c kernel.RotaryAngles) error {
	call := d.faults.expect(op, func(row, value int64) error {
		return kernel.NegativePosition{Value: value, Sequence: int(row) / c.Length, Token: int(row) % c.Length}
	})
	return launch(d, kernelOf("rotary", "angles", c.Cosines.Type), oneEach(c.Positions.Len*(c.Width-c.Pairs())), anglesArgs{
		rows: int64(c.Positions.Len), width: int64(c.Width), pairs: int64(c.Pairs()), interleaved: flag(c.Interleaved), factor: c.Factor,
		positions: indicesOf(c.Positions), frequencies: c.Frequencies.Device, frequencyType: int64(c.Frequencies.Type),
		cosines: c.Cosines.Device, sines: c.Sines.Device, fault: d.faults.address(), call: call,
	})
}
