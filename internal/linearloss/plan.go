package linearloss

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

const (
	// classStep keeps a tile's rows, and its part of the weights, aligned.
	classStep = 8
	// thinnest is the side of a tile below which a GEMM waits for memory.
	thinnest = 64
	// widestAligned is the width from which a tile is cut to suit a GEMM's own tiles.
	widestAligned = 256
)

// The default limits, for each head. A GPU's products reach their speed only on far larger tiles than a CPU's.
const (
	cpuLimit = 32 << 20
	gpuLimit = 512 << 20
)

// Sizes is all that a plan depends on, besides what is wanted of it.
type Sizes struct {
	Rows, Classes int
	Heads         []HeadSizes
	Type          kernel.Type // of x and the logits
	Limit         int         // bytes of scratch memory, or 0 for the default of the device
	// ColumnWeights says that they are Hidden × Classes. Like probabilities, that is not for half types.
	ColumnWeights bool

	onGPU bool
}

// HeadSizes describes a [Head].
type HeadSizes struct {
	Hidden  int
	Weights kernel.Type // of their gradient
}

// headSet has a bit for each head.
type headSet uint8

func (s headSet) has(head int) bool { return s>>head&1 != 0 }

// headSets is the set of those whose weights are of a half type, and that of all.
func (s Sizes) headSets() (half, all headSet) {
	for i, h := range s.Heads {
		all |= 1 << i
		if h.Weights.IsHalf() {
			half |= 1 << i
		}
	}
	return half, all
}

// A traversal goes over the logits tile by tile. By rows, each tile has all classes, so it can
// give the loss and finishes its rows of the gradient of x. By classes, each finishes its
// rows of the weights' gradient. A gradient that is summed over several tiles needs room to
// be summed in float32 if it is of a half type, and that is what decides between the two.
type traversal struct {
	byClasses     bool
	rows, classes int // of a tile
	loss          bool
	dx, dw        headSet
	stash         stash
}

// on settles the limit.
func (s Sizes) on(gpu bool) Sizes {
	s.onGPU = gpu
	if gpu {
		s.Limit = cmp.Or(s.Limit, len(s.Heads)*gpuLimit)
	} else {
		s.Limit = cmp.Or(s.Limit, len(s.Heads)*cpuLimit)
	}
	return s
}

// Check reports a limit that leaves no room for some traversal, on any device.
func (s Sizes) Check() error {
	s = s.on(false)
	if s.Rows > math.MaxInt32 {
		return fmt.Errorf("x has %d rows; want at most %d", s.Rows, math.MaxInt32)
	}
	half, all := s.headSets()
	p := planner{s, s.Rows, true}
	least := max(p.bytes(traversal{rows: 1, classes: s.Classes, dx: all, dw: all &^ half}), p.bytes(traversal{byClasses: true, rows: 1, classes: classStep, dw: all}))
	if least > s.budget() {
		return fmt.Errorf("the scratch limit is %d bytes; %d rows of %d classes need %d or more", s.Limit, s.Rows, s.Classes, least*16/15+16)
	}
	return nil
}

// budget leaves room for the panels that the CPU's GEMM packs.
func (s Sizes) budget() int {
	if s.onGPU {
		return s.Limit
	}
	return s.Limit - s.Limit/16
}

// planner chooses the traversals of the rows that are kept.
type planner struct {
	Sizes
	kept    int
	gathers bool // those are not all the rows
}

func (p planner) bytes(w traversal) int {
	return kernel.ScratchBytes(func(s *kernel.Scratch) { p.layOut(s, w) })
}

func (p planner) fits(w traversal) bool { return p.bytes(w) <= p.budget() }

// largest is the greatest n in [1, most] that fits, or 0.
func largest(most int, fits func(n int) bool) int {
	if fits(most) { // tried apart, since a single tile needs no sums
		return most
	}
	lo, hi := 0, most
	for hi-lo > 1 {
		if middle := (lo + hi) / 2; fits(middle) {
			lo = middle
		} else {
			hi = middle
		}
	}
	return lo
}

// pitchOf aligns the rows of a wide tile, without which a GPU cannot use its best products.
func pitchOf(classes int) int {
	const step = 64
	if classes < widestAligned {
		return classes
	}
	return kernel.RoundUp(classes, step)
}

// evenly is the size, a multiple of step if it can be, of as few equal parts of n as are at most most.
func evenly(n, most, step int) int {
	if most == 0 || most >= n || most < step {
		return min(most, n)
	}
	return kernel.EvenParts(n, most/step*step, step)
}

// stepOf is what the classes of a tile of about so many should be a multiple of.
func stepOf(classes int) int {
	if classes < widestAligned {
		return classStep
	}
	return widestAligned
}

// inSteps rounds classes down to suit a tile.
func inSteps(classes int) int { return classes - classes%stepOf(classes) }

// mostRows is the height of the tallest tiles of whole rows that fit.
func (p planner) mostRows(w traversal) int {
	w.classes = p.Classes
	return largest(p.kept, func(n int) bool { w.rows = n; return p.fits(w) })
}

// byRows gives w as few tiles as fit, of up to so many rows.
func (p planner) byRows(w traversal, most int) traversal {
	w.rows, w.classes = min(p.mostRows(w), most), p.Classes
	w.rows = evenly(p.kept, w.rows, map[bool]int{true: widestAligned, false: 1}[w.rows >= 4*widestAligned])
	return w
}

// byClasses gives w the widest tiles that fit.
func (p planner) byClasses(w traversal, rows int) traversal {
	w.byClasses, w.rows = true, rows
	w.classes = largest(p.Classes, func(n int) bool { w.classes = n; return p.fits(w) })
	w.classes = evenly(p.Classes, w.classes, stepOf(w.classes))
	return w
}

// isThin reports whether the tiles of a traversal by classes are too narrow.
func (p planner) isThin(w traversal) bool { return w.classes < min(p.Classes, thinnest) }

// plan lists the traversals that give what is wanted, with as few products as the limit allows.
// lenders are the heads that have a gradient of their weights, which is free memory until it is written.
func (p planner) plan(want traversal, lenders headSet) []traversal {
	// With fewer rows than this, adding to float32 sums takes longer than another product.
	fewestRows := map[bool]int{false: thinnest, true: 1024 / len(p.Heads)}[p.onGPU]
	rows := p.mostRows(want)
	half, _ := p.headSets()
	if want.dw == 0 || rows >= min(p.kept, fewestRows) || rows > 0 && want.dw&half == 0 && !p.Type.IsHalf() {
		return []traversal{p.byRows(want, rows)}
	}
	if want.loss && want.dw == lenders {
		if both := p.stashing(want); both != nil {
			return both
		}
	}
	rest := p.byClasses(traversal{dx: want.dx, dw: want.dw}, p.kept)
	for rows := p.kept; p.isThin(rest); rows = kernel.CeilDiv(rows, 2) {
		rest = p.byClasses(traversal{dw: want.dw}, rows)
		if rows == 1 {
			break
		}
	}
	first := traversal{loss: want.loss, dx: want.dx &^ rest.dx}
	if first.loss || first.dx != 0 {
		return []traversal{p.byRows(first, p.kept), rest}
	}
	return []traversal{rest}
}

// tallEnough is the height from which a tile's products run at full speed.
func (p planner) tallEnough() int {
	return min(p.kept, map[bool]int{false: 256, true: 1024}[p.onGPU])
}

// stashing is a traversal by rows and one by classes that share a [stash], or nil if that would not pay.
func (p planner) stashing(want traversal) []traversal {
	const leastShare = 8 // of the classes, for the copies to pay
	s := stash{heads: want.dw, inGradient: p.classesThatGradientsHold(want.dw)}
	if s.inGradient*leastShare < p.Classes {
		return nil
	}
	first := traversal{loss: true, dx: want.dx, stash: s}
	rows := p.mostRows(first)
	if rows < p.tallEnough() { // by classes, the product for x is then the faster
		first.dx &^= s.heads
	} else if rest := p.Classes - s.inGradient; rest > 0 { // what such tiles leave of the scratch memory holds more
		first = p.byRows(first, p.tallEnough())
		s.inScratch = largest(rest, func(n int) bool { first.stash.inScratch = n; return p.fits(first) })
		if s.inScratch < rest {
			s.inScratch = inSteps(s.inScratch)
		}
		first.stash = s
	}
	second := p.byClasses(traversal{dx: want.dx &^ first.dx, dw: want.dw, stash: s}, p.kept)
	if p.isThin(second) {
		first.dx = want.dx
		second = p.byClasses(traversal{dw: want.dw, stash: s}, p.kept)
	}
	if p.isThin(second) {
		return nil
	}
	return []traversal{p.byRows(first, p.kept), second}
}
