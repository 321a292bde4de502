package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// operand is what a pass reads or writes, from the group's first element on.
// Microkernels take only T, in the group's layout. Any other operand is staged:
// converted, masked or rearranged a chunk at a time, within the first-level cache.
//
// It holds no kernel.Buffer, since Go keeps only structs of up to four words and four fields in registers,
// and a copy of a larger one waits for the stores that made it.
type operand struct {
	host   unsafe.Pointer
	length int
	stored kernel.Type
	access access
}

// access is how a pass gets at an operand's elements.
type access uint8

const (
	direct access = iota
	staged
	masked // staged under the group's masks
)

func operandOf[T simd.Float](s []T) operand {
	return operand{host: unsafe.Pointer(unsafe.SliceData(s)), length: len(s), stored: typeOf[T]()}
}

func (o operand) buffer() kernel.Buffer {
	return kernel.Buffer{Type: o.stored, Len: o.length, Host: o.host}
}

func (o operand) present() bool { return o.stored != 0 }

func (o operand) isStaged() bool { return o.access != direct }

// elementsOf is for an operand that is not staged.
func elementsOf[T simd.Float](o operand) []T { return unsafe.Slice((*T)(o.host), o.length) }

// of returns the group's part of a tensor.
func (g *group[T]) of(b kernel.Buffer) operand {
	b = b.From(g.offset)
	o := operand{host: b.Host, length: b.Len, stored: b.Type}
	if g.packs || b.Type != typeOf[T]() {
		o.access = staged
	}
	return o
}

// perLine returns the group's part of a buffer with one T per line.
func (g *group[T]) perLine(b kernel.Buffer) []T {
	return kernel.Elements[T](b)[g.first : g.first+g.count]
}

// scratchOperand returns an operand in the i-th area of scratch memory.
func (g *group[T]) scratchOperand(i int) operand {
	_, end := g.extent(0, g.length)
	return operandOf(g.area(i, end))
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
		g.load(elementsOf[T](held)[start:], o, lo, min(lo+step, g.length))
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
	case o.access == masked:
		g.loadMasked(dst, o.buffer(), lo, hi)
	case g.transposed:
		g.widen(g.temporary[:], o.buffer(), r)
		g.transposeByStrips(g.Set, dst, r.rows, g.temporary[:], r.cols, r.rows, r.cols)
	default:
		g.widen(dst, o.buffer(), r)
	}
}

func (g *group[T]) store(o operand, src []T, lo, hi int) {
	r := g.inTensor(lo, hi)
	if g.transposed {
		g.transposeByStrips(g.Set, g.temporary[:], r.cols, src, r.rows, r.cols, r.rows)
		src = g.temporary[:]
	}
	g.narrow(o.buffer(), src, r)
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
