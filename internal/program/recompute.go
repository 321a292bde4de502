package program

import (
	"fmt"
	"math"
	"sort"
)

// The budgets that are tried fall by this ratio, from what the program takes as it is.
const (
	rungRatio = 0.9
	rungs     = 60
)

// Recompute makes p's intermediate values fit a limit, by dropping some after their first use and
// computing them again for a later one. balance is the flops that take as long as moving a byte.
//
// The budgets that it tries do not depend on the limit, so the least that its error names does fit.
func Recompute(p Program, limit int, balance float64) (Program, error) {
	arena := Plan(p)
	least := arena.Intermediate()
	if least <= limit {
		return p, nil
	}
	graph, tried := newDataflow(p, balance), map[int]Program{}
	budget := func(rung int) float64 { return float64(arena.Intermediate()) * math.Pow(rungRatio, float64(rung+1)) }
	// at is nil if the rung takes too much recomputation.
	at := func(rung int) Program {
		if _, ok := tried[rung]; !ok {
			tried[rung] = graph.rematerialize(arena.Fixed + int(budget(rung)))
		}
		return tried[rung]
	}
	// An arena is seldom much below its budget, so the search starts near the limit.
	likely := sort.Search(rungs, func(rung int) bool { return budget(rung+1) <= float64(limit) })
	for rung := likely; rung < rungs && at(rung) != nil; rung++ {
		if Plan(at(rung)).Intermediate() <= limit {
			return at(rung), nil
		}
	}
	const lowestFew = 6
	end := sort.Search(rungs, func(rung int) bool { return at(rung) == nil })
	for rung := max(end-lowestFew, 0); rung < end; rung++ {
		if at(rung) == nil {
			continue
		}
		least = min(least, Plan(at(rung)).Intermediate())
		if least <= limit {
			return at(rung), nil
		}
	}
	return nil, fmt.Errorf("the memory limit is %d bytes, and even with recomputation the graph needs %d", limit, least)
}
