package linearloss

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

const (
	alignment = 256
	// classStep keeps a tile's rows, and its part of the weights, aligned.
	classStep = 8
	// thinnest is the side of a tile below which a GEMM waits for memory.
	thinnest = 64
	// widestAligned is the width from which a tile is cut to suit a GEMM's own tiles.
	widestAligned = 256
)

// The default limits. A GPU's products reach their speed only on far larger tiles than a CPU's.
const (
	cpuLimit = 32 << 20
	gpuLimit = 512 << 20
)

// Sizes is all that a plan depends on, besides what is wanted of it.
type Sizes struct {
	Rows, Hidden, Classes int
	Type                  kernel.Type
	Limit                 int // bytes of scratch memory, or 0 for the default of the device
	// ColumnWeights says that they are Hidden × Classes. Like probabilities, that is not for half types.
	ColumnWeights bool
}

// A traversal goes over the logits tile by tile. By rows, each tile has all classes, so it can
// give the loss and finishes its rows of the gradient of x. By classes, each finishes its
// rows of the weights' gradient. A gradient that is summed over several tiles needs room to
// be summed in float32 if it is of a half type, and that is what decides between the two.
type traversal struct {
	byClasses     bool
	rows, classes int // of a tile
	loss, dx, dw  bool
}

// on settles the limit.
func (s Sizes) on(gpu bool) Sizes {
	if gpu {
		s.Limit = cmp.Or(s.Limit, gpuLimit)
	} else {
		s.Limit = cmp.Or(s.Limit, cpuLimit)
	}
	return s
}

// Check reports a limit that leaves no room for some traversal, on any device.
func (s Sizes) Check() error {
	s = s.on(false)
	if s.Rows > math.MaxInt32 {
		return fmt.Errorf("x has %d rows; want at most %d", s.Rows, math.MaxInt32)
	}
	least := max(s.bytes(traversal{rows: 1, classes: s.Classes, dx: true, dw: !s.Type.IsHalf()}, s.Rows, true),
		s.bytes(traversal{byClasses: true, rows: 1, classes: classStep, dw: true}, s.Rows, true))
	if least > s.budget() {
		return fmt.Errorf("the scratch limit is %d bytes; %d rows of %d classes need %d or more", s.Limit, s.Rows, s.Classes, least*16/15+16)
	}
	return nil
}

// budget leaves room for the panels that a GEMM packs.
func (s Sizes) budget() int { return s.Limit - s.Limit/16 }

func (s Sizes) bytes(w traversal, kept int, gathers bool) int {
	var a arena
	s.layOut(&a, w, kept, gathers)
	return a.used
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
	return kernel.CeilDiv(classes, step) * step
}

// evenly is the size, a multiple of step if it can be, of as few equal parts of n as are at most most.
func evenly(n, most, step int) int {
	if most == 0 || most >= n || most < step {
		return min(most, n)
	}
	return kernel.CeilDiv(kernel.CeilDiv(n, kernel.CeilDiv(n, most/step*step)), step) * step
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
func (s Sizes) plan(want traversal, kept int, gathers, onGPU bool) []traversal {
	s = s.on(onGPU)
	// With fewer rows than this, adding to float32 sums takes longer than another product.
	fewestRows := map[bool]int{false: thinnest, true: 1024}[onGPU]
	all := s.byRows(want, kept, gathers)
	if !want.dw || all.rows >= min(kept, fewestRows) || all.rows > 0 && !s.Type.IsHalf() {
		return []traversal{all}
	}
	rest := s.byClasses(traversal{dx: want.dx, dw: true}, kept, kept, gathers)
	for rows := kept; rest.classes < min(s.Classes, thinnest); rows = kernel.CeilDiv(rows, 2) {
		rest = s.byClasses(traversal{dw: true}, rows, kept, gathers)
		if rows == 1 {
			break
		}
	}
	if first := (traversal{loss: want.loss, dx: want.dx && !rest.dx}); first.loss || first.dx {
		return []traversal{s.byRows(first, kept, gathers), rest}
	}
	return []traversal{rest}
}

// arena hands out aligned parts of scratch memory, or without any, just counts them.
type arena struct {
	memory kernel.Buffer
	used   int
}

func (a *arena) take(needed bool, t kernel.Type, n int) (b kernel.Buffer) {
	if !needed {
		return b
	}
	if a.memory.Present() {
		b = a.memory.Slice(a.used, n*t.Size()).As(t)
	}
	a.used += kernel.CeilDiv(n*t.Size(), alignment) * alignment
	return b
}

// scratch is the memory of one traversal. What it does not need is absent.
type scratch struct {
	upstream, ids, ones, logits kernel.Buffer
	x                           kernel.Buffer // a tile's kept rows of x, and then of its gradient
	dx, dw, dBias               kernel.Buffer // sums
}

func (s Sizes) layOut(a *arena, w traversal, kept int, gathers bool) (m scratch) {
	wide := s.Type.Compute()
	m.upstream, m.ids = a.take(true, wide, 1), a.take(gathers, kernel.Int32, kept)
	m.ones, m.logits = a.take(w.dw, s.Type, w.rows), a.take(true, s.Type, w.rows*pitchOf(w.classes))
	m.x = a.take(gathers, s.Type, w.rows*s.Hidden)
	m.dx = a.take(w.dx && w.byClasses && w.classes < s.Classes, wide, w.rows*s.Hidden)
	sums := w.dw && w.rows < kept && s.Type.IsHalf()
	m.dw, m.dBias = a.take(sums, wide, w.classes*s.Hidden), a.take(sums, wide, w.classes)
	return m
}
