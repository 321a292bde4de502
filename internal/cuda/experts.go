package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// experts is one pass of gated experts. The forward pass has no gradients.
type experts struct {
	kernel.GatedExpertsGrad
	device *Device
	op     string
	// Scratch memory, with a row for each slot.
	rows, units, dSaved kernel.Buffer
}

// step is a launch, or a few.
type step func() error

func runSteps(steps ...step) error {
	for _, s := range steps {
		if err := s(); err != nil {
			return err
		}
	}
	return nil
}

// ifWanted leaves out steps that serve only an absent gradient.
func ifWanted(gradient kernel.Buffer, steps ...step) step {
	return func() error {
		if !gradient.Present() {
			return nil
		}
		return runSteps(steps...)
	}
}

func (d *Device) gatedExperts(op string, c kernel.GatedExperts) error {
	e := &experts{GatedExpertsGrad: kernel.GatedExpertsGrad{GatedExperts: c}, device: d, op: op}
	err := d.cutScratch(func(s *kernel.Scratch) { e.rows, e.units = e.bySlot(s, c.Width), e.bySlot(s, c.Hidden) })
	if err != nil {
		return err
	}
	if e.suitsHopper() {
		return (&hopperExperts{experts: e}).forward()
	}
	return runSteps(
		e.spread(c.X), e.multiply(e.gateAndUp(e.rows)), e.alongRows("swiGLU", c.Hidden, c.Token.Len, kernel.Buffer{}, e.arguments()),
		e.multiply(e.down()), e.combine(c.Y, c.Weights),
	)
}

// gatedExpertsGrad needs no expert's output: a weight's gradient is the dot
// product of the units with dy·Down, which the other gradients need anyway.
func (d *Device) gatedExpertsGrad(op string, c kernel.GatedExpertsGrad) error {
	e := &experts{GatedExpertsGrad: c, device: d, op: op}
	if e.suitsHopper() {
		return (&hopperExperts{experts: e}).backward()
	}
	err := d.cutScratch(func(s *kernel.Scratch) {
		e.rows, e.units, e.dSaved = e.bySlot(s, c.Width), e.bySlot(s, c.Hidden), e.bySlot(s, 2*c.Hidden)
	})
	if err != nil {
		return err
	}
	return runSteps(
		e.spread(c.DY), e.multiply(e.hiddenGrad(e.rows)), e.swiGLUGrad,
		ifWanted(c.DDown, e.multiply(e.downGrad(e.rows))),
		ifWanted(c.DGateUp, e.spread(c.X), e.multiply(e.gateUpGrad(e.rows))),
		ifWanted(c.DX, e.multiply(e.inputGrad()), e.combine(c.DX, kernel.Buffer{})),
	)
}

// bySlot takes a row for each slot.
func (e *experts) bySlot(s *kernel.Scratch, columns int) kernel.Buffer {
	return s.Take(e.X.Type, e.Token.Len*columns)
}

// The six products. Those that read x or dy take it as an argument, since it may have been spread to the slots.

func (e *experts) gateAndUp(x kernel.Buffer) segmentProduct {
	return segmentProduct{e.Segments(), byColumnMajor, e.Width, 2 * e.Hidden, x, e.GateUp, e.Saved}
}

func (e *experts) down() segmentProduct {
	return segmentProduct{e.Segments(), byColumnMajor, e.Hidden, e.Width, e.units, e.Down, e.rows}
}

func (e *experts) hiddenGrad(dy kernel.Buffer) segmentProduct {
	return segmentProduct{e.Segments(), byRowMajor, e.Width, e.Hidden, dy, e.Down, e.units}
}

func (e *experts) inputGrad() segmentProduct {
	return segmentProduct{e.Segments(), byRowMajor, 2 * e.Hidden, e.Width, e.dSaved, e.GateUp, e.rows}
}

func (e *experts) downGrad(dy kernel.Buffer) segmentProduct {
	return segmentProduct{e.Segments(), weightGrad, e.Width, e.Hidden, dy, e.units, e.DDown}
}

func (e *experts) gateUpGrad(x kernel.Buffer) segmentProduct {
	return segmentProduct{e.Segments(), weightGrad, 2 * e.Hidden, e.Width, e.dSaved, x, e.DGateUp}
}

func (e *experts) multiply(p segmentProduct) step {
	return func() error { return e.device.multiplySegments(e.op, p) }
}

func (e *experts) arguments() expertArgs {
	return expertArgs{
		tokens: int64(e.Tokens), topK: int64(e.Token.Len / e.Tokens), width: int64(e.Width), hidden: int64(e.Hidden),
		slot: e.Slot.Device, token: e.Token.Device, weights: e.Weights.Device, dWeights: e.DWeights.Device,
		bySlot: e.rows.Device, saved: e.Saved.Device, dSaved: e.dSaved.Device, units: e.units.Device,
	}
}

// alongRows gives a thread to each vector of some rows. The tensor with a row for each token is optional.
func (e *experts) alongRows(name string, length, rows int, byToken kernel.Buffer, a expertArgs) step {
	a.byToken = byToken.Device
	k, elements := widthFor("experts", name, length, e.rows, e.Saved, byToken)
	return func() error { return launch(e.device, k, oneEach(rows*length/elements), a) }
}

// spread copies each token's row to its slots.
func (e *experts) spread(byToken kernel.Buffer) step {
	return e.alongRows("spread", e.Width, e.Token.Len, byToken, e.arguments())
}

// combine sums the rows of each token's slots. The weights are optional.
func (e *experts) combine(byToken, weights kernel.Buffer) step {
	a := e.arguments()
	a.weights = weights.Device
	return e.alongRows("combine", e.Width, e.Tokens, byToken, a)
}

func (e *experts) swiGLUGrad() error {
	k, _ := widthFor("experts", "swiGLUGrad", e.Hidden, e.rows, e.Saved)
	return launch(e.device, k, oneEach(e.Token.Len*warp), e.arguments())
}
