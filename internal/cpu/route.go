package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func (e engine[T]) route(c kernel.Route) {
	expert, choice := kernel.Elements[int32](c.Expert), kernel.Elements[int32](c.Choice)
	parallel.Ranges(c.Tokens, grain/(c.Experts*c.K), func(lo, hi int) {
		for token := lo; token < hi; token++ {
			scores, last := kernel.Elements[T](c.Scores)[token*c.Experts:][:c.Experts], -1
			for pair := token * c.K; pair < (token+1)*c.K; pair++ {
				last = bestAfter(scores, last)
				expert[pair], choice[pair] = int32(last), int32(token*c.Experts+last)
			}
		}
	})

	// A counting sort, in which load is by turns each expert's count, next slot, and count again.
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

// bestAfter is the next in rank after last, or the first if last is −1.
func bestAfter[T float32 | float64](scores []T, last int) int {
	score := func(e int) T {
		if v := scores[e]; !math.IsNaN(float64(v)) {
			return v
		}
		return T(math.Inf(-1))
	}
	beats := func(e, other int) bool { return score(e) > score(other) || score(e) == score(other) && e < other }
	best := -1
	for e := range scores {
		if (last < 0 || beats(last, e)) && (best < 0 || beats(e, best)) {
			best = e
		}
	}
	return best
}
