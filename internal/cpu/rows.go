package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// rows serves the ops that call microkernels on slices of their own, where a group would not fit.
type rows[T simd.Float] struct {
	*simd.Set[T]
	converter[T]
	pool *scratchPool[T]
}

func (e engine[T]) newRows() rows[T] { return rows[T]{e.Set, e.converter(), e.scratch} }

func (r rows[T]) release() { r.pool.put(r.scratch) }

// read returns n elements of b, widened into an area if they must be.
func (r rows[T]) read(area int, b kernel.Buffer, at, n int) []T {
	values := r.target(area, b, at, n)
	if b.Type != typeOf[T]() {
		r.widen(values, b, span(at, n))
	}
	return values
}

// target is where to compute n elements of b, for write.
func (r rows[T]) target(area int, b kernel.Buffer, at, n int) []T {
	if b.Type == typeOf[T]() {
		return kernel.Elements[T](b)[at:][:n]
	}
	return r.area(area, n)
}

func (r rows[T]) write(b kernel.Buffer, at int, values []T) {
	if b.Type != typeOf[T]() {
		r.narrow(b, values, span(at, len(values)))
	}
}

func (r rows[T]) run(k *simd.Kernel[T], t simd.Tile[T]) {
	if r.tile = t; t.NextSize == 0 { // an unmapped address would cost a page walk each time
		r.tile.Next, r.tile.NextToo = uintptr(unsafe.Pointer(r.scratch)), uintptr(unsafe.Pointer(r.scratch))
	}
	k.Rows(&r.tile)
}

// sum totals a pass over one row, in blocks.
func (r rows[T]) sum(k *simd.Kernel[T], x, y []T, a T) (total float64) {
	r.a[0] = a
	for lo := 0; lo < len(x); lo += rowBlock {
		r.acc[0] = 0
		r.run(k, simd.Tile[T]{X: x[lo:], Y: y[min(lo, len(y)):], A: r.a[:], Acc: r.acc[:], Rows: 1, Cols: min(rowBlock, len(x)-lo)})
		total += float64(r.acc[0])
	}
	return total
}

// line makes a pass over one row.
func (r rows[T]) line(k *simd.Kernel[T], t simd.Tile[T], a, b, c float64) {
	r.a[0], r.b[0], r.c[0] = T(a), T(b), T(c)
	t.A, t.B, t.C, t.K, t.Rows, t.Cols = r.a[:], r.b[:], r.c[:], 1, 1, len(t.Out)
	r.run(k, t)
}

// fetching has t prefetch the elements of two buffers from at on.
func fetching[T simd.Float](t simd.Tile[T], first, second kernel.Buffer, at int) simd.Tile[T] {
	t.NextSize = first.Type.Size()
	t.Next, t.NextToo = uintptr(first.Host)+uintptr(at*t.NextSize), uintptr(second.Host)+uintptr(at*t.NextSize)
	return t
}
