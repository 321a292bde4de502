package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// gatedExpertsGrad needs no expert's output: a weight's gradient is the dot
// product of the hidden row with dy·Down, which the other gradients need anyway.
func (e engine[T]) gatedExpertsGrad(c kernel.GatedExpertsGrad) error {
	slots, token, segments := c.Token.Len, kernel.Elements[int32](c.Token), c.Segments()
	memory := borrow(3 * slots * c.Hidden * sizeOf[T]())
	defer lentScratch.Put(memory)
	hidden, dSaved := memory.As(typeOf[T]()).Slice(0, slots*c.Hidden), memory.As(typeOf[T]()).Slice(slots*c.Hidden, c.Saved.Len)
	err := e.gatheredSegmentMatMul(kernel.SegmentMatMul{Segments: segments, K: c.Width, N: c.Hidden, X: c.DY, W: c.Down, Y: hidden}, token)
	if err != nil {
		return err
	}
	parallel.Loop(slots, grain/c.Hidden, swiGLUGradBody[T]{c, e, kernel.Elements[T](hidden), kernel.Elements[T](dSaved)})
	if c.DDown.Present() {
		err = e.gatheredWeightGrad(kernel.SegmentWeightGrad{Segments: segments, K: c.Width, N: c.Hidden, A: c.DY, B: hidden, DW: c.DDown}, token, nil)
	}
	if err == nil && c.DGateUp.Present() {
		err = e.gatheredWeightGrad(kernel.SegmentWeightGrad{Segments: segments, K: 2 * c.Hidden, N: c.Width, A: dSaved, B: c.X, DW: c.DGateUp}, nil, token)
	}
	if err != nil || !c.DX.Present() {
		return err
	}
	s := schedules.Get()
	defer schedules.Put(s)
	if err := s.read(segments); err != nil {
		return err
	}
	e.multiplyAndScatter(s, c.Token, kernel.SegmentMatMul{K: 2 * c.Hidden, N: c.Width, X: dSaved, W: c.GateUp, Y: c.DX})
	return nil
}

// swiGLUGradBody finds dy·Down in hidden, and leaves there the weighted rows that Down was applied to.
type swiGLUGradBody[T simd.Float] struct {
	kernel.GatedExpertsGrad
	engine         engine[T]
	hidden, dSaved []T
}

// Run takes pairs [lo, hi).
func (c *swiGLUGradBody[T]) Run(lo, hi int) {
	saved := c.engine.newRows()
	defer saved.release()
	for pair := lo; pair < hi; pair++ {
		dWeight := c.runSlot(saved, int(kernel.Elements[int32](c.Slot)[pair]), kernel.Elements[T](c.Weights)[pair])
		if c.DWeights.Present() {
			kernel.Elements[T](c.DWeights)[pair] = dWeight
		}
	}
}

func (c *swiGLUGradBody[T]) runSlot(saved rows[T], slot int, weight T) (dWeight T) {
	rows, first := rowKernels[T]{c.engine.Set, saved.scratch}, slot*2*c.Hidden
	var total float64
	for j := 0; j < c.Hidden; j += chunk {
		n := min(chunk, c.Hidden-j)
		gate, up := saved.read(0, c.Saved, first+j, n), saved.read(1, c.Saved, first+c.Hidden+j, n)
		dGate, dUp := c.dSaved[first+j:][:n], c.dSaved[first+c.Hidden+j:][:n]
		hidden, activation := c.hidden[slot*c.Hidden+j:][:n], rows.scratch.chunks[0][:n]
		rows.swiGLU(activation, gate, up)
		total += float64(rows.dot(activation, hidden))
		rows.scale(hidden, hidden, weight)
		rows.run(rows.set.SwiGLUGrad.Rows, dGate, gate, up, hidden)
		rows.swiGLU(dUp, gate, hidden)
		rows.scale(hidden, activation, weight)
	}
	return T(total)
}
