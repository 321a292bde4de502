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
	least := max(s.bytes(traversal{rows: 1, classes: s.Classes, dx: all, dw: all &^ half}, s.Rows, true),
		s.bytes(traversal{byClasses: true, rows: 1, classes: classStep, dw: all}, s.Rows, true))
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

func (s Sizes) bytes(w traversal, kept int, gathers bool) int {
	var a kernel.Scratch
	s.layOut(&a, w, kept, gathers)
	return a.Used
}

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
	return kernel.RoundUp(kernel.CeilDiv(n, kernel.CeilDiv(n, most/step*step)), step)
}

func (s Sizes) byRows(w traversal, kept int, gathers bool) traversal {
	w.classes = s.Classes
	w.rows = largest(kept, func(n int) bool { w.rows = n; return s.bytes(w, kept, gathers) <= s.budget() })
	w.rows = evenly(kept, w.rows, map[bool]int{true: widestAligned, false: 1}[w.rows >= 4*widestAligned])
	return w
}

func (s Sizes) byClasses(w traversal, rows, kept int, gathers bool) traversal {
	w.byClasses, w.rows = true, rows
	w.classes = largest(s.Classes, func(n int) bool { w.classes = n; return s.bytes(w, kept, gathers) <= s.budget() })
	w.classes = evenly(s.Classes, w.classes, map[bool]int{true: widestAligned, false: classStep}[w.classes >= widestAligned])
	return w
}

// plan lists the traversals that give what is wanted, with as few products as the limit allows.
func (s Sizes) plan(want traversal, kept int, gathers bool) []traversal {
	// With fewer rows than this, adding to float32 sums takes longer than another product.
	fewestRows := map[bool]int{false: thinnest, true: 1024 / len(s.Heads)}[s.onGPU]
	all := s.byRows(want, kept, gathers)
	half, _ := s.headSets()
	if want.dw == 0 || all.rows >= min(kept, fewestRows) || all.rows > 0 && want.dw&half == 0 && !s.Type.IsHalf() {
		return []traversal{all}
	}
	rest := s.byClasses(traversal{dx: want.dx, dw: want.dw}, kept, kept, gathers)
	for rows := kept; rest.classes < min(s.Classes, thinnest); rows = kernel.CeilDiv(rows, 2) {
		rest = s.byClasses(traversal{dw: want.dw}, rows, kept, gathers)
		if rows == 1 {
			break
		}
	}
	first := traversal{loss: want.loss, dx: want.dx &^ rest.dx}
	if first.loss || first.dx != 0 {
		return []traversal{s.byRows(first, kept, gathers), rest}
	}
	return []traversal{rest}
}

// scratch is the memory of one traversal. What it does not need is absent.
type scratch struct {
	upstream, ids, ones kernel.Buffer
	heads               [maxHeads]headScratch
}

type headScratch struct {
	logits kernel.Buffer
	x      kernel.Buffer // a tile's kept rows of x, and then of its gradient
	sums   gradientSums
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

func (s Sizes) layOut(a *kernel.Scratch, w traversal, kept int, gathers bool) (m scratch) {
	take := func(needed bool, t kernel.Type, n int) kernel.Buffer {
		if !needed {
			return kernel.Buffer{}
		}
		return a.Take(t, n)
	}
	wide := s.Type.Compute()
	m.upstream, m.ids = take(true, wide, 1), take(gathers, kernel.Int32, kept)
	m.ones = take(w.dw != 0, s.Type, w.rows)
	for i, sizes := range s.Heads {
		h := &m.heads[i]
		h.logits = take(true, s.Type, w.rows*pitchOf(w.classes))
		h.x = take(gathers, s.Type, w.rows*sizes.Hidden)
		h.sums.dx = take(w.dx.has(i) && w.byClasses && w.classes < s.Classes, wide, w.rows*sizes.Hidden)
		manyTiles := w.dw.has(i) && w.rows < kept
		if manyTiles && sizes.Weights.IsHalf() && !w.byClasses && s.onGPU {
			h.sums.inGradient = classesInGradient(w.classes)
		}
		h.sums.dw = take(manyTiles && sizes.Weights.IsHalf(), wide, (w.classes-h.sums.inGradient)*sizes.Hidden)
		h.sums.dBias = take(manyTiles && (sizes.Weights.IsHalf() || s.Type.IsHalf()), wide, w.classes)
	}
	return m
}
