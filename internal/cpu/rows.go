package cpu

import (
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
	r.tile = t
	k.Rows(&r.tile)
}

func (r rows[T]) dot(x, y []T) T {
	r.acc[0] = 0
	r.run(&r.Dot, simd.Tile[T]{X: x, Y: y, Acc: r.acc[:], Rows: 1, Cols: len(x)})
	return r.acc[0]
}
