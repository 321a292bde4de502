package cuda

import (
	"errors"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// hopperExperts is a pass whose products gather tokens and apply SwiGLU themselves. They share one schedule.
type hopperExperts struct {
	*experts
	schedule          schedule
	slotWeights, dots kernel.Buffer
}

// suitsHopper does not depend on the number of tokens, so neither do a token's bits.
func (e *experts) suitsHopper() bool {
	if e.device.computeMajor != 9 || !e.X.Type.IsHalf() || e.GateUp.Type != e.X.Type || e.Down.Type != e.X.Type {
		return false
	}
	offsets := uint64(e.Width|e.Hidden) * 2
	for _, b := range []kernel.Buffer{e.X, e.GateUp, e.Down, e.Saved, e.DY, e.DGateUp, e.DDown} {
		offsets |= b.Device
	}
	return offsets%vectorBytes == 0 && !e.device.refusesTMA(new(tensorMap).right(e.gateAndUp(e.X)))
}

func (h *hopperExperts) forward() error {
	return runSteps(h.scheduleFor(h.down()), h.gatherToUnits, h.multiplyLoaded(h.down()), h.combine(h.Y, h.Weights))
}

func (h *hopperExperts) backward() error {
	err := h.device.cutScratch(func(s *kernel.Scratch) {
		slots := h.Token.Len
		h.rows, h.dSaved = h.bySlot(s, max(h.Width, h.Hidden)), h.bySlot(s, 2*h.Hidden)
		h.slotWeights, h.dots = s.Take(kernel.Float32, slots), s.Take(kernel.Float32, slots*kernel.CeilDiv(h.Hidden, sm90Tiling.columns))
	})
	if err != nil {
		return err
	}
	h.units = h.rows // they are last read before the rows are written
	return runSteps(
		h.scheduleFor(h.gateUpGrad(h.X)), h.byPair("spreadWeights"), h.gatherToSavedGrad,
		ifWanted(h.DWeights, h.byPair("sumDots")),
		ifWanted(h.DDown, h.gatherToDownGrad),
		ifWanted(h.DGateUp, h.gatherToGateUpGrad),
		ifWanted(h.DX, h.multiplyLoaded(h.inputGrad()), h.combine(h.DX, kernel.Buffer{})),
	)
}

// scheduleFor makes a schedule that serves every product, if p is a gradient of weights, and otherwise all but those.
func (h *hopperExperts) scheduleFor(p segmentProduct) step {
	return func() error {
		a, err := h.device.scheduleSegments(h.op, p, sm90Tiling, 0)
		h.schedule = a.schedule
		return err
	}
}

// multiplyLoaded is a product that gathers nothing.
func (h *hopperExperts) multiplyLoaded(p segmentProduct) step {
	return func() error {
		a := hopperArgs{product: p.arguments(h.schedule)}
		if err := a.describe(p); err != nil {
			return err
		}
		g := h.device.gridFor(p, sm90Tiling, h.schedule)
		return launch(h.device, kernelOf(sm90Tiling.source, formKernels[p.form], p.c.Type), g, a)
	}
}

// gather launches a product of experts90.cu, in tiles of so many columns, with the maps of a.
func (h *hopperExperts) gather(name string, p segmentProduct, columns int, a gatheringArgs) error {
	t := sm90Tiling
	t.columns = columns
	a.product, a.token, a.weights, a.dots = p.arguments(h.schedule), h.Token.Device, h.slotWeights.Device, h.dots.Device
	return launch(h.device, kernelOf("experts90", name, p.c.Type), h.device.gridFor(p, t, h.schedule), a)
}

// halves describes the gate's columns of a matrix like Saved, and the others.
func (h *hopperExperts) halves(gate, up *tensorMap, b kernel.Buffer) error {
	return errors.Join(
		gate.windows(b, h.Token.Len, h.Hidden, 2*h.Hidden, sliceRows),
		up.windows(b.From(h.Hidden), h.Token.Len, h.Hidden, 2*h.Hidden, sliceRows),
	)
}

func (h *hopperExperts) gatherToUnits() error {
	p := h.gateAndUp(h.X)
	p.n, p.c = h.Hidden, h.units
	var a gatheringArgs
	err := errors.Join(a.loaded.stack(h.GateUp, 2*p.Weights, p.n, p.k, boxSide), a.result.result(p), h.halves(&a.gate, &a.up, h.Saved))
	if err != nil {
		return err
	}
	return h.gather("gateAndUp", p, sm90Tiling.columns/2, a)
}

func (h *hopperExperts) gatherToSavedGrad() error {
	p := h.hiddenGrad(h.DY)
	var a gatheringArgs
	err := errors.Join(a.loaded.right(p), a.result.result(p), h.halves(&a.gate, &a.up, h.dSaved), h.halves(&a.savedGate, &a.savedUp, h.Saved))
	if err != nil {
		return err
	}
	return h.gather("hiddenGrad", p, sm90Tiling.columns, a)
}

func (h *hopperExperts) gatherToDownGrad() error {
	p := h.downGrad(h.DY)
	var a gatheringArgs
	if err := errors.Join(a.loaded.right(p), a.result.result(p)); err != nil {
		return err
	}
	return h.gather("downGrad", p, sm90Tiling.columns, a)
}

func (h *hopperExperts) gatherToGateUpGrad() error {
	p := h.gateUpGrad(h.X)
	var a gatheringArgs
	if err := errors.Join(a.loaded.left(p), a.result.stack(p.c, p.Weights, p.k, p.n, boxSide)); err != nil {
		return err
	}
	p.a, p.b, p.k, p.n = p.b, p.a, p.n, p.k // the kernel computes the transpose
	return h.gather("gateUpGrad", p, sm90Tiling.columns, a)
}

func (h *hopperExperts) byPair(name string) step {
	a := h.arguments()
	a.slotWeights, a.dots, a.dotsPerSlot = h.slotWeights.Device, h.dots.Device, int64(h.dots.Len/h.Token.Len)
	return func() error { return launch(h.device, kernelOf("experts", name, h.X.Type), oneEach(h.Token.Len), a) }
}
