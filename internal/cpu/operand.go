package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

// operand is what a pass reads or writes, from the group's first element on.
// Microkernels take only T, in the group's layout. Any other operand is staged:
// converted, masked or rearranged a chunk at a time, within the first-level cache.
type operand struct {
	kernel.Buffer
	staged, masked bool
}

// of returns the group's part of a tensor.
func (g *group[T]) of(b kernel.Buffer) operand {
	return operand{Buffer: b.From(g.offset), staged: g.packs || b.Type != typeOf[T]()}
}

// perLine returns the group's part of a buffer with one T per line.
func (g *group[T]) perLine(b kernel.Buffer) []T {
	return kernel.Elements[T](b)[g.first : g.first+g.count]
}

// scratchOperand returns an operand in the i-th area of scratch memory.
func (g *group[T]) scratchOperand(i int) operand {
	_, end := g.extent(0, g.length)
	return operand{Buffer: bufferOf(g.area(i, end))}
}

// extent is where [lo, hi) along the lines begins and ends in an operand that is not staged.
func (g *group[T]) extent(lo, hi int) (start, end int) {
	if g.columns {
		return lo * g.stride, (hi-1)*g.stride + g.count
	}
	return lo, (g.count-1)*g.stride + hi
}

// chunkLength is how much of the lines one chunk holds. Rows that share a group fit whole.
func (g *group[T]) chunkLength() int { return int(chunk / uint32(g.count)) }

// loadResident reads a tensor into the i-th area if the plan is to read it once, and otherwise leaves it.
func (g *group[T]) loadResident(i int, o operand) operand {
	if !g.resident {
		return o
	}
	held := g.scratchOperand(i)
	for lo, step := 0, g.chunkLength(); lo < g.length; lo += step {
		start, _ := g.extent(lo, lo)
		g.load(kernel.Elements[T](held.Buffer)[start:], o, lo, min(lo+step, g.length))
	}
	return held
}

// inTensor locates [lo, hi) along the lines.
func (g *group[T]) inTensor(lo, hi int) rectangle {
	switch {
	case g.transposed:
		return rectangle{lo, g.count, hi - lo, g.tensorStride, hi - lo}
	case g.columns:
		return rectangle{lo * g.tensorStride, hi - lo, g.count, g.tensorStride, g.stride}
	default:
		return rectangle{lo, g.count, hi - lo, g.tensorStride, g.stride}
	}
}

func (g *group[T]) load(dst []T, o operand, lo, hi int) {
	r := g.inTensor(lo, hi)
	switch {
	case o.masked:
		g.loadMasked(dst, o.Buffer, lo, hi)
	case g.transposed:
		g.widen(g.temporary[:], o.Buffer, r)
		g.transposeByStrips(g.Set, dst, r.rows, g.temporary[:], r.cols, r.rows, r.cols)
	default:
		g.widen(dst, o.Buffer, r)
	}
}

func (g *group[T]) store(o operand, src []T, lo, hi int) {
	r := g.inTensor(lo, hi)
	if g.transposed {
		g.transposeByStrips(g.Set, g.temporary[:], r.cols, src, r.rows, r.cols, r.rows)
		src = g.temporary[:]
	}
	g.narrow(o.Buffer, src, r)
}

// lineHas reports whether line i of the group holds, in tensor b, a value that matches.
func (g *group[T]) lineHas(b kernel.Buffer, i int, matches func(float64) bool) bool {
	start, step := g.offset+i*g.tensorStride, 1
	if g.columns && !g.transposed {
		start, step = g.offset+i, g.tensorStride
	}
	for j := range g.length {
		if matches(b.Float(start + j*step)) {
			return true
		}
	}
	return false
}
