package cpu

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/parallel"
)

// share is a logit, and what it counts for.
type share struct{ logit, weight float64 }

type candidate struct {
	share
	id int
}

// shortlist is the ids that may still be drawn, in ascending order. The likeliest is always among them.
type shortlist struct {
	candidates []candidate
	spare      []share
}

var shortlists parallel.FreeList[shortlist]

// keepCount keeps the k likeliest and any that tie with the last, and returns their weight.
func (s *shortlist) keepCount(k int) float64 {
	s.spare = s.spare[:0]
	for _, c := range s.candidates {
		s.spare = append(s.spare, share{c.logit, 1})
	}
	least, _ := boundary(s.spare, float64(k))
	s.candidates = slices.DeleteFunc(s.candidates, func(c candidate) bool { return c.logit < least })
	return s.total()
}

// keepMass keeps the fewest likeliest whose weights reach a mass. Of equals, the lower ids come first.
func (s *shortlist) keepMass(mass float64) {
	s.spare = s.spare[:0]
	for _, c := range s.candidates {
		s.spare = append(s.spare, c.share)
	}
	least, reached := boundary(s.spare, mass)
	kept := s.candidates[:0]
	for _, c := range s.candidates {
		if c.logit > least {
			kept = append(kept, c)
		} else if c.logit == least && reached < mass {
			kept, reached = append(kept, c), reached+c.weight
		}
	}
	s.candidates = kept
}

// keepWeights keeps those with some weight or more. The likeliest weighs 1.
func (s *shortlist) keepWeights(least float64) {
	s.candidates = slices.DeleteFunc(s.candidates, func(c candidate) bool { return c.weight < least })
}

func (s *shortlist) total() (total float64) {
	for _, c := range s.candidates {
		total += c.weight
	}
	return total
}

// draw returns the id at a share u of the total weight.
func (s *shortlist) draw(u float64) (id int) {
	mass := u * s.total()
	for _, c := range s.candidates {
		id, mass = c.id, mass-c.weight
		if mass < 0 {
			break
		}
	}
	return id
}

// boundary finds the highest logit such that those which reach it weigh goal or more, or else the lowest of all,
// and the weight of those above it. It is quickselect, so it takes linear time, and it reorders the shares.
func boundary(shares []share, goal float64) (logit, above float64) {
	for turn := uint64(1); ; turn++ {
		// Pivots are scattered by the golden ratio, so that no usual order of logits is a slow one.
		pivot := shares[(turn*0x9e3779b97f4a7c15>>32)%uint64(len(shares))].logit
		var higher, equal float64
		endOfHigher, startOfLower := 0, len(shares)
		for i := 0; i < startOfLower; {
			switch next := shares[i]; {
			case next.logit > pivot:
				shares[i], shares[endOfHigher] = shares[endOfHigher], next
				higher += next.weight
				endOfHigher++
				i++
			case next.logit < pivot:
				startOfLower--
				shares[i], shares[startOfLower] = shares[startOfLower], next
			default:
				equal += next.weight
				i++
			}
		}
		switch {
		case above+higher >= goal && endOfHigher > 0:
			shares = shares[:endOfHigher]
		case above+higher+equal >= goal || startOfLower == len(shares):
			return pivot, above + higher
		default:
			shares, above = shares[startOfLower:], above+higher+equal
		}
	}
}
