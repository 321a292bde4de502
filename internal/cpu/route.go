package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func (e engine[T]) route(c kernel.Route) {
	parallel.Loop(c.Tokens, grain/(4*c.Experts), topKBody[T](c))
	if !c.Slot.Present() {
		return
	}

	// A counting sort, in which load is by turns each expert's count, next slot, and count again.
	expert := kernel.Elements[int32](c.Expert)
	load, slot, token := kernel.Elements[int32](c.Load), kernel.Elements[int32](c.Slot), kernel.Elements[int32](c.Token)
	clear(load)
	for _, e := range expert {
		load[e]++
	}
	var first int32
	for e, count := range load {
		load[e], first = first, first+count
	}
	for pair, e := range expert {
		slot[pair], token[load[e]] = load[e], int32(pair/c.K)
		load[e]++
	}
	for e := len(load) - 1; e > 0; e-- {
		load[e] -= load[e-1]
	}
}

type topKBody[T simd.Float] kernel.Route

// Run chooses the experts of tokens [lo, hi).
func (c *topKBody[T]) Run(lo, hi int) {
	expert, choice := kernel.Elements[int32](c.Expert), kernel.Elements[int32](c.Choice)
	for token := lo; token < hi; token++ {
		first, best := token*c.Experts, expert[token*c.K:][:c.K]
		topK(best, kernel.Elements[T](c.Scores)[first:][:c.Experts])
		for i, e := range best {
			choice[token*c.K+i] = int32(first) + e
		}
	}
}

// topK sets best to the indices of the largest scores, in order. It is a heapsort that keeps only so many.
func topK[T float32 | float64](best []int32, scores []T) {
	r := ranking[T](scores)
	for i := range best {
		best[i] = int32(i)
	}
	for i := len(best)/2 - 1; i >= 0; i-- {
		r.siftDown(best, i)
	}
	least := r.score(best[0])
	for i := len(best); i < len(scores); i++ {
		if scores[i] > least {
			best[0] = int32(i)
			r.siftDown(best, 0)
			least = r.score(best[0])
		}
	}
	for end := len(best) - 1; end > 0; end-- {
		best[0], best[end] = best[end], best[0]
		r.siftDown(best[:end], 0)
	}
}

// ranking orders the indices of some scores.
type ranking[T float32 | float64] []T

func (r ranking[T]) score(i int32) T {
	if math.IsNaN(float64(r[i])) {
		return T(math.Inf(-1))
	}
	return r[i]
}

func (r ranking[T]) beats(i, j int32) bool {
	return r.score(i) > r.score(j) || r.score(i) == r.score(j) && i < j
}

// siftDown restores a heap, whose root is the last in rank, from one place down.
func (r ranking[T]) siftDown(heap []int32, at int) {
	for child := 2*at + 1; child < len(heap); child = 2*at + 1 {
		if child+1 < len(heap) && r.beats(heap[child], heap[child+1]) {
			child++
		}
		if r.beats(heap[child], heap[at]) {
			return
		}
		heap[at], heap[child] = heap[child], heap[at]
		at = child
	}
}
