package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A position is a multiple of finePositions plus a remainder, and its turn is the product of theirs. Neighbouring
// tokens share the first and there are few of the second, so a pair seldom costs a sine. The bits still depend on the position alone.
const finePositions = 32

func (e engine[T]) rotaryAngles(c kernel.RotaryAngles) error {
	for i := range c.Positions.Len {
		if p := c.Positions.Index(i); p < 0 {
			return kernel.NegativePosition{Value: p, Sequence: i / c.Length, Token: i % c.Length}
		}
	}
	// Each range computes the fine turns for itself, so it must be long enough to repay that.
	parallel.Loop(c.Positions.Len, 16*finePositions, anglesBody[T]{c})
	return nil
}

type anglesBody[T simd.Float] struct{ kernel.RotaryAngles }

func (c *anglesBody[T]) Run(lo, hi int) {
	s, size := doubleScratch.get(), 2*c.Pairs()
	defer doubleScratch.put(s)
	coarse, fines := s.area(0, size), s.area(1, finePositions*size)
	coarseOf, known := int64(-1), [finePositions]bool{}
	for i := lo; i < hi; i++ {
		position := c.Positions.Index(i)
		rest := position % finePositions
		fine := fines[int(rest)*size:][:size]
		if !known[rest] {
			c.turns(fine, rest, 1)
			known[rest] = true
		}
		if coarseOf != position-rest {
			coarseOf = position - rest
			c.turns(coarse, coarseOf, c.Factor)
		}
		c.fillRow(i, coarse, fine)
	}
}

// turns gives the cosine and the sine of each pair in turn, times a factor.
func (c *anglesBody[T]) turns(to []float64, position int64, factor float64) {
	for j := range c.Pairs() {
		frequency := c.Frequencies.Float(j)
		angle := float64(float64(position) * frequency)
		sine, cosine := math.Sincos(angle)
		// What the product lost in rounding grows with the position, so turn by that too.
		lostSine, lostCosine := math.Sincos(math.FMA(float64(position), frequency, -angle))
		to[2*j] = factor * (cosine*lostCosine - sine*lostSine)
		to[2*j+1] = factor * (sine*lostCosine + cosine*lostSine)
	}
}

func (c *anglesBody[T]) fillRow(row int, coarse, fine []float64) {
	cosines, sines := kernel.Elements[T](c.Cosines)[row*c.Width:][:c.Width], kernel.Elements[T](c.Sines)[row*c.Width:][:c.Width]
	pairs := c.Pairs()
	step, apart := 1, pairs
	if c.Interleaved {
		step, apart = 2, 1
	}
	for j := range pairs {
		cosine := T(coarse[2*j]*fine[2*j] - coarse[2*j+1]*fine[2*j+1])
		sine := T(coarse[2*j+1]*fine[2*j] + coarse[2*j]*fine[2*j+1])
		first, second := j*step, j*step+apart
		cosines[first], cosines[second] = cosine, cosine
		sines[first], sines[second] = -sine, sine
	}
	for j := 2 * pairs; j < c.Width; j++ {
		cosines[j], sines[j] = 1, 0
	}
}

func documentPositions(c kernel.DocumentPositions) {
	positions := kernel.Elements[int32](c.Positions)
	for first := 0; first < len(positions); first += c.Length {
		positions[first] = 0
		for i := first + 1; i < first+c.Length; i++ {
			positions[i] = 0
			if c.IDs.Index(i) == c.IDs.Index(i-1) {
				positions[i] = positions[i-1] + 1
			}
		}
	}
}
