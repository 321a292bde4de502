package cpu

import (
	"iter"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// biasLanes deals the heads of keys out to tasks, so that no two tasks add to one element of a bias's gradient.
// Heads that share a part of the bias go to one task, or to a few that each have a copy of the gradient, its lane.
// None of this depends on the number of workers, so neither does the order of any sum.
type biasLanes struct {
	count           int
	batch, keyHeads int
	// The bias differs along so many entries of the batch and so many heads of keys: all of them, or 1.
	ownEntries, ownHeads int
}

// leastBiasTasks is how many tasks lanes are added for.
const leastBiasTasks = 8

func biasLanesFor(c *kernel.AttentionGrad) biasLanes {
	l := biasLanes{count: 1, batch: c.KeyBatch(), keyHeads: c.KeyHeads, ownEntries: c.KeyBatch(), ownHeads: c.KeyHeads}
	if !c.DBias.Present() {
		return l
	}
	bias := &c.Masks.Bias
	if bias.Offset(c.Heads*c.Queries) == bias.Start {
		l.ownEntries = 1
	}
	if bias.Offset(c.Queries) == bias.Start {
		l.ownHeads = 1
	}
	l.count = min(kernel.CeilDiv(leastBiasTasks, l.ownEntries*l.ownHeads), l.sharers())
	return l
}

// sharers is how many heads of keys add to each part of the bias.
func (l biasLanes) sharers() int { return l.batch / l.ownEntries * (l.keyHeads / l.ownHeads) }

func (l biasLanes) tasks() int { return l.ownEntries * l.ownHeads * l.count }

// heads yields a task's heads of keys, counted through the batch. Its lane is task mod count.
func (l biasLanes) heads(task int) iter.Seq[int] {
	return func(yield func(int) bool) {
		part, sharedHeads := task/l.count, l.keyHeads/l.ownHeads
		for sharer := task % l.count; sharer < l.sharers(); sharer += l.count {
			entry, head := part/l.ownHeads+sharer/sharedHeads, part%l.ownHeads+sharer%sharedHeads
			if !yield(entry*l.keyHeads + head) {
				return
			}
		}
	}
}

// addToBias adds a tile of the scores' gradient to the task's lane.
func (g *headGrad[T]) addToBias(dScores []T, lo, n int) {
	bias, one := &g.Masks.Bias, g.a[:1]
	one[0] = 1
	for i := range g.count {
		row, sums := dScores[i*scorePitch:][:n], g.dBias[bias.Offset(g.row+i)+lo*bias.Step:]
		if bias.Step == 0 {
			g.run(&g.Sum, simd.Tile[T]{X: row, A: g.zeros[:], Acc: sums[:1], Rows: 1, Cols: n})
		} else {
			g.run(&g.Axpby, simd.Tile[T]{X: row, Y: sums[:n], Out: sums[:n], A: one, B: one, Rows: 1, Cols: n})
		}
	}
}

// sumLanes sets dst to the sum of the lanes, which lie one after another.
func (e engine[T]) sumLanes(dst kernel.Buffer, lanes []T) {
	sum := bufferOf(lanes[:dst.Len])
	for at := dst.Len; at < len(lanes); at += dst.Len {
		e.axpby(kernel.Axpby{A: 1, X: sum, B: 1, Y: bufferOf(lanes[at:][:dst.Len]), Out: sum})
	}
	cast(e.codecs, kernel.Cast{Src: sum, Dst: dst})
}
