package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (e engine[T]) dropout(c kernel.Dropout) {
	counter := kernel.SplitMix64(kernel.SplitMix64(uint64(c.Seed.Index(0))) + c.Stream)
	forElements(e, c.Y.Len, dropoutBody[T]{c.X, c.Y, counter, uint64(c.Least()), T(1 / (1 - c.Rate))})
}

type dropoutBody[T simd.Float] struct {
	x, y    kernel.Buffer
	counter uint64 // of the first pair of elements
	least   uint64 // draw that keeps an element
	scale   T
}

func (c *dropoutBody[T]) RunGroup(g *group[T]) {
	const low = 1<<kernel.DrawBits - 1
	kept, least, factors := g.area(0, chunk), c.least, [2]T{0, c.scale}
	for i, next := 0, c.counter+uint64(g.offset/2); i < g.length; i, next = i+2, next+1 {
		draws := kernel.SplitMix64(next)
		kept[i], kept[i+1] = factors[(least-1-draws&low)>>63], factors[(least-1-draws>>32&low)>>63]
	}
	g.apply(&pass[T]{kernel: &g.KeptProduct, x: g.of(c.x), y: operandOf(kept), out: g.of(c.y), a: g.zeros[:], k: 1, next: g.prefetchAhead(c.x, c.y)})
}
