package cpu

import (
	"math"
	"sync/atomic"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The CPU has only the elementwise kernels that our own ops call by name. A kernel.Map does any other.

// tanhGain is the K at which the Tanh microkernel gives tanh(x).
const tanhGain = 2 * math.Log2E

func (e engine[T]) affine(out, x kernel.Buffer, factor, term float64) {
	forElements(e, out.Len, affineBody[T]{out, x, factor, term})
}

type affineBody[T simd.Float] struct {
	out, x       kernel.Buffer
	factor, term float64
}

func (c *affineBody[T]) RunGroup(g *group[T]) {
	g.apply(&pass[T]{kernel: &g.Affine, x: g.of(c.x), out: g.of(c.out), a: g.zeros[:], b: g.constant(&g.b, c.factor), c: g.constant(&g.c, c.term)})
}

func (e engine[T]) axpby(c kernel.Axpby) {
	if !c.Y.Present() {
		e.affine(c.Out, c.X, c.A, 0)
		return
	}
	forElements(e, c.Out.Len, axpbyBody[T](c))
}

type axpbyBody[T simd.Float] kernel.Axpby

func (c *axpbyBody[T]) RunGroup(g *group[T]) {
	g.apply(&pass[T]{
		kernel: &g.Combine, x: g.of(c.X), y: g.of(c.Y), out: g.of(c.Out), next: g.prefetchAhead(c.X, c.Y),
		a: g.constant(&g.a, c.A), b: g.constant(&g.b, c.B), c: g.constant(&g.c, math.Copysign(0, -1)),
	})
}

func (e engine[T]) fill(c kernel.Fill) {
	forElements(e, c.Dst.Len, fillBody[T](c))
}

type fillBody[T simd.Float] kernel.Fill

func (c *fillBody[T]) RunGroup(g *group[T]) {
	dst := c.Dst.Slice(g.offset, g.length)
	if c.Value == 0 {
		clear(kernel.Elements[byte](dst))
		return
	}
	dst.SetFloat(0, c.Value)
	if dst.Type.IsHalf() {
		bits := kernel.Elements[uint16](dst)
		fill(bits, bits[0])
	} else {
		fill(kernel.Elements[T](dst), T(c.Value))
	}
}

func (e engine[T]) rescale(c kernel.Rescale) {
	forElements(e, c.X.Len, rescaleBody[T](c))
}

type rescaleBody[T simd.Float] kernel.Rescale

func (c *rescaleBody[T]) RunGroup(g *group[T]) {
	x := g.of(c.X)
	g.apply(&pass[T]{kernel: &g.Affine, x: x, out: x, a: g.zeros[:], b: g.constant(&g.b, c.Factor), c: g.zeros[:], next: g.prefetchAhead(c.X)})
	sum := g.sum(&pass[T]{kernel: &g.Sum, x: x, a: g.zeros[:]})[0]
	if math.IsNaN(sum) || math.IsInf(sum, 0) {
		atomic.StoreInt32(&kernel.Elements[int32](c.NonFinite)[0], 1)
	}
}
