package linearloss

import "github.com/fusegrad/fusegrad/internal/kernel"

// scratch is the memory of one traversal. What it does not need is absent.
type scratch struct {
	upstream, ids, ones kernel.Buffer
	heads               [maxHeads]headScratch
}

type headScratch struct {
	logits  kernel.Buffer
	x       kernel.Buffer // a tile's kept rows of x, and then of its gradient
	stashed kernel.Buffer
	sums    gradientSums
}

type gradientSums struct {
	dx, dw, dBias kernel.Buffer
	// inGradient is how many of the first classes have their sums in the weights' gradient itself, and not in dw.
	inGradient int
}

// classesInGradient is how many rows of float32 sums a half gradient has room for, after a gap of one. See roundInPlace.
func classesInGradient(classes int) int {
	if classes < widestAligned {
		return 0
	}
	return (classes/2 - 1) / classStep * classStep
}

// layOut begins with what has the same place in every traversal.
func (p planner) layOut(s *kernel.Scratch, w traversal) (m scratch) {
	take := func(needed bool, t kernel.Type, n int) kernel.Buffer {
		if !needed {
			return kernel.Buffer{}
		}
		return s.Take(t, n)
	}
	wide := p.Type.Compute()
	m.upstream, m.ids = s.Take(wide, 1), take(p.gathers, kernel.Int32, p.kept)
	for i := range p.Heads {
		m.heads[i].stashed = take(w.stash.heads.has(i), p.Type, p.kept*pitchOf(w.stash.inScratch))
	}
	m.ones = take(w.dw != 0, p.Type, w.rows)
	for i, sizes := range p.Heads {
		h := &m.heads[i]
		h.logits = s.Take(p.Type, w.rows*pitchOf(w.classes))
		h.x = take(p.gathers, p.Type, w.rows*sizes.Hidden)
		h.sums.dx = take(w.dx.has(i) && w.byClasses && (w.classes < p.Classes || w.stash.heads != 0), wide, w.rows*sizes.Hidden)
		manyTiles := w.dw.has(i) && w.rows < p.kept
		if manyTiles && sizes.Weights.IsHalf() && !w.byClasses && p.onGPU {
			h.sums.inGradient = classesInGradient(w.classes)
		}
		h.sums.dw = take(manyTiles && sizes.Weights.IsHalf(), wide, (w.classes-h.sums.inGradient)*sizes.Hidden)
		h.sums.dBias = take(manyTiles && (sizes.Weights.IsHalf() || p.Type.IsHalf()), wide, w.classes)
	}
	return m
}
