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
	parts := []scratchPart{e.bySlot(&e.rows, c.Width), e.bySlot(&e.units, c.Hidden)}
	return d.withParts(parts, func() error {
		if e.suitsHopper() {
			return (&hopperExperts{experts: e}).forward()
		}
		return runSteps(
			e.spread(c.X), e.multiply(e.gateAndUp(e.rows)), e.alongRows("swiGLU", c.Hidden, c.Token.Len, e.arguments()),
			e.multiply(e.down()), e.combine(c.Y, c.Weights),
		)
	})
}

// gatedExpertsGrad needs no expert's output: a weight's gradient is the dot
// product of the units with dy·Down, which the other gradients need anyway.
func (d *Device) gatedExpertsGrad(op string, c kernel.GatedExpertsGrad) error {
	e := &experts{GatedExpertsGrad: c, device: d, op: op}
	if e.suitsHopper() {
		return (&hopperExperts{experts: e}).backward()
	}
	parts := []scratchPart{e.bySlot(&e.rows, c.Width), e.bySlot(&e.units, c.Hidden), e.bySlot(&e.dSaved, 2*c.Hidden)}
	return d.withParts(parts, func() error {
		return runSteps(
			e.spread(c.DY), e.multiply(e.hiddenGrad(e.rows)), e.swiGLUGrad,
			ifWanted(c.DDown, e.multiply(e.downGrad(e.rows))),
			ifWanted(c.DGateUp, e.spread(c.X), e.multiply(e.gateUpGrad(e.rows))),
			ifWanted(c.DX, e.multiply(e.inputGrad()), e.combine(c.DX, kernel.Buffer{})),
		)
	})
}

// scratchPart asks for a buffer of scratch memory.
type scratchPart struct {
	to     *kernel.Buffer
	stored kernel.Type
	length int
}

func (e *experts) bySlot(to *kernel.Buffer, columns int) scratchPart {
	return scratchPart{to, e.X.Type, e.Token.Len * columns}
}

// withParts sets the buffers of parts for the time of use.
func (d *Device) withParts(parts []scratchPart, use step) error {
	const alignment = 256
	starts := make([]int, len(parts)+1)
	for i, p := range parts {
		starts[i+1] = starts[i] + kernel.CeilDiv(p.length*p.stored.Size(), alignment)*alignment
	}
	return d.WithScratch(starts[len(parts)], func(scratch kernel.Buffer) error {
		for i, p := range parts {
			*p.to = scratch.Slice(starts[i], p.length*p.stored.Size()).As(p.stored)
		}
		return use()
	})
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

// kernelFor picks the kernel that takes whole vectors of rows of some length, if it can, and says how many elements it takes at once.
func (e *experts) kernelFor(name string, length int, a expertArgs) (k kernelName, elements int) {
	size := e.X.Type.Size()
	if (a.byToken|a.saved|uint64(length*size))%vectorBytes == 0 {
		return kernelOf("experts", name+"Vectors", e.X.Type), vectorBytes / size
	}
	return kernelOf("experts", name+"Singly", e.X.Type), 1
}

// alongRows gives a thread to each vector of some rows.
func (e *experts) alongRows(name string, length, rows int, a expertArgs) step {
	k, elements := e.kernelFor(name, length, a)
	return func() error { return launch(e.device, k, oneEach(rows*length/elements), a) }
}

// spread copies each token's row to its slots.
func (e *experts) spread(byToken kernel.Buffer) step {
	a := e.arguments()
	a.byToken = byToken.Device
	return e.alongRows("spread", e.Width, e.Token.Len, a)
}

// combine sums the rows of each token's slots. The weights are optional.
func (e *experts) combine(byToken, weights kernel.Buffer) step {
	a := e.arguments()
	a.byToken, a.weights = byToken.Device, weights.Device
	return e.alongRows("combine", e.Width, e.Tokens, a)
}

func (e *experts) swiGLUGrad() error {
	a := e.arguments()
	k, _ := e.kernelFor("swiGLUGrad", e.Hidden, a)
	return launch(e.device, k, oneEach(e.Token.Len*warp), a)
}
