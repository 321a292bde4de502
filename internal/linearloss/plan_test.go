package linearloss

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// everything is wanted of the first head.
var everything = traversal{loss: true, dx: 1, dw: 1}

func TestTheDefaultLimitFollowsTheDevice(t *testing.T) {
	for _, c := range []struct {
		onGPU         bool
		given, wanted int
	}{{false, 0, 32 << 20}, {true, 0, 512 << 20}, {true, 32 << 20, 32 << 20}} {
		s := Sizes{Rows: 16384, Heads: []HeadSizes{{Hidden: 768, Weights: kernel.BFloat16}}, Classes: 50257, Type: kernel.BFloat16, Limit: c.given}
		require.NoError(t, s.Check())
		p := planner{Sizes: s.on(c.onGPU), kept: s.Rows}
		for _, w := range p.plan(everything, 1) {
			require.LessOrEqual(t, p.bytes(w), c.wanted, c)
			require.Greater(t, p.bytes(w), c.wanted/4, c)
		}
	}
}

func TestLargeHeadsTakeOneTraversalOnAGPU(t *testing.T) {
	half := HeadSizes{Hidden: 2048, Weights: kernel.BFloat16}
	for rows, heads := range map[int][]HeadSizes{2048: {{Hidden: 4096, Weights: kernel.Float32}}, 1024: {half, half}} {
		p := planner{Sizes: Sizes{Rows: 8192, Heads: heads, Classes: 128256, Type: kernel.BFloat16}.on(true), kept: 8192}
		want := traversal{rows: rows, classes: p.Classes, loss: true, dx: 1, dw: 1}
		require.Equal(t, []traversal{want}, p.plan(everything, 1))
	}
}

func TestALargeHalfHeadStashesWhatFits(t *testing.T) {
	s := Sizes{Rows: 8192, Heads: []HeadSizes{{Hidden: 4096, Weights: kernel.BFloat16}}, Classes: 128256, Type: kernel.BFloat16}.on(true)
	for kept, want := range map[int]stash{8192: {1, 64000, 16640}, 2048: {1, 128256, 0}} {
		require.Equal(t, want, planner{s, kept, kept < s.Rows}.plan(everything, 1)[0].stash)
	}
}

// A tile's product must overwrite no stashed tile that is still to be read, and its own only if that has room to be copied.
func TestTheWeightsGradientOverwritesNoStash(t *testing.T) {
	r, stashes := rand.New(rand.NewPCG(1, 2)), 0
	size := func(bits int) int { return 1 + r.IntN(2<<r.IntN(bits)) }
	for range 20000 {
		types := []kernel.Type{kernel.BFloat16, kernel.Float32}
		s := Sizes{Rows: size(14), Classes: size(17), Type: types[r.IntN(2)], Limit: size(30)}
		for range 1 + r.IntN(maxHeads) {
			s.Heads = append(s.Heads, HeadSizes{Hidden: size(12), Weights: types[r.IntN(2)]})
		}
		if s.Check() != nil {
			continue
		}
		_, all := s.headSets()
		p := planner{s.on(r.IntN(2) == 0), s.Rows, r.IntN(2) == 0}
		plan := p.plan(traversal{loss: true, dx: all, dw: all}, all)
		for _, w := range plan {
			require.True(t, w.rows > 0 && p.fits(w), "%+v of %+v", w, p)
		}
		if w := plan[len(plan)-1]; w.stash.heads != 0 {
			stashes++
			checkStash(t, p, w)
		}
	}
	require.Greater(t, stashes, 200)
}

func checkStash(t *testing.T, p planner, w traversal) {
	class := 0
	for _, tile := range p.tilesAcross(w) {
		require.Equal(t, class, tile.FirstClass)
		class += tile.Classes
		fitsScratch := tile.Pitch <= pitchOf(w.classes)
		require.True(t, fitsScratch || class <= w.stash.classes(), "%+v of %+v", tile, p)
		for head := 0; head < len(p.Heads) && tile.FirstClass < w.stash.inGradient; head++ {
			start, end := p.stashOffset(w.stash, head, tile.FirstClass), p.stashOffset(w.stash, head, class)
			written := class * p.classBytes(head)
			isSafe := tile.FirstClass*p.classBytes(head) <= start && (written <= start || fitsScratch) && written <= end
			require.True(t, isSafe && end <= p.Classes*p.classBytes(head) && start%16 == 0, "%+v of %+v", tile, p)
		}
	}
	require.Equal(t, p.Classes, class)
}
