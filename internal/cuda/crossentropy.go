package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func newLossArgs(p kernel.LossParams, in kernel.LossInputs, state, dx kernel.Buffer) lossArgs {
	a := lossArgs{
		rows: int64(p.Rows), classes: int64(p.Classes), firstRow: int64(p.Tile.FirstRow), firstClass: int64(p.Tile.FirstClass), rowIDs: p.Tile.RowIDs.Device,
		scale: p.Scale, cap: p.Cap, gain: p.Gain(), smoothing: p.Smoothing, zLoss: p.ZLoss,
		ignore: p.Ignore, mean: flag(p.Reduction == kernel.ReduceMean), perRowUpstream: flag(p.Reduction == kernel.ReduceNone),
		sharesRows: flag(p.SharesRows), sharesClasses: flag(p.SharesClasses),
		logits: in.Logits.Device, weights: in.Weights.Device, lse: in.LSE.Device, state: state.Device, dx: dx.Device,
	}
	if in.Labels.Type.IsIndex() {
		a.labels = indicesOf(in.Labels)
	} else {
		a.probabilities, a.probabilityType = in.Labels.Device, int64(in.Labels.Type)
	}
	return a
}

// launchOnRows runs the plain kernel, which needs fewer registers, where the options allow.
func (a *lossArgs) launchOnRows(d *Device, pass string, rows kernel.Lines, stored kernel.Type, gathers bool) error {
	name := "plain"
	if a.cap != 0 || a.smoothing != 0 || a.probabilities != 0 || gathers && (a.lse != 0 || a.sharesClasses != 0) {
		name = "general"
	}
	k := lineKernel{source: "crossentropy", name: name + pass, stored: stored, inputs: 1, gathers: gathers, shifts: gathers, emits: a.dx != 0}
	k.brief, k.tiny = name == "plain", name == "plain"
	return launchOnLines(d, k, rows, a, &a.partition)
}

// sumRows launches a kernel that is built on the function of that name.
func (a *lossArgs) sumRows(d *Device, name string, stored kernel.Type) error {
	const rowsPerPart, partialBytes = 4 * maxThreads, 3 * 8
	k, parts := kernelOf("crossentropy", name, stored), min(int(a.rows)/rowsPerPart, 2*d.multiprocessors)
	a.parts = int64(parts)
	if parts > 1 {
		partials, err := d.workspace(parts * partialBytes)
		a.partials = partials.Device
		if err == nil {
			err = launch(d, k, grid{blocks: parts, threads: maxThreads}, *a)
		}
		if err != nil {
			return err
		}
	}
	return launch(d, k, oneBlock, *a)
}

func (d *Device) crossEntropy(op string, c kernel.CrossEntropy) error {
	a := newLossArgs(c.LossParams, c.LossInputs, c.State, c.DX)
	a.constantUpstream = c.Upstream
	switch c.Only {
	case kernel.LossInvert:
		return launch(d, kernelOf("crossentropy", "lossInvert", c.Logits.Type), oneEach(1), a)
	case kernel.LossRebase:
		return launch(d, kernelOf("crossentropy", "lossRebase", c.Logits.Type), oneEach(c.Rows), a)
	case kernel.LossMerge:
		return launch(d, kernelOf("crossentropy", "lossMerge", c.Logits.Type), oneEach(c.Rows), a)
	}
	if c.Does(kernel.LossBegin) {
		a.fault, a.call = d.faults.expectIndex(op, "label", c.Classes)
		if err := a.sumRows(d, "lossNorms", c.Logits.Type); err != nil {
			return err
		}
	}
	if c.Does(kernel.LossRows) {
		if err := a.launchOnRows(d, "Loss", c.Lines(), c.Logits.Type, true); err != nil {
			return err
		}
	}
	if !c.Does(kernel.LossEnd) {
		return nil
	}
	return a.sumRows(d, "lossTotals", c.Logits.Type)
}

func (d *Device) crossEntropyGrad(c kernel.CrossEntropyGrad) error {
	a := newLossArgs(c.LossParams, c.LossInputs, c.State, c.DX)
	a.upstream = c.Upstream.Device
	return a.launchOnRows(d, "LossGrad", c.Lines(), c.Logits.Type, false)
}
