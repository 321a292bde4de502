package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func (e engine[T]) rotate(c kernel.Rotate) {
	positions, perTile := c.Cosines.Len/c.Width, min(max(chunk/c.Width, 1), maxLines)
	tiles := kernel.CeilDiv(positions, perTile)
	body := rotateBody[T]{c, e, positions, perTile, tiles}
	parallel.Loop(c.X.Len/c.Cosines.Len*tiles, grain/(min(perTile, positions)*c.Width), body)
}

// rotateBody takes tiles of perTile positions, of which a sequence has so many.
type rotateBody[T simd.Float] struct {
	kernel.Rotate
	engine                    engine[T]
	positions, perTile, tiles int
}

func (c *rotateBody[T]) Run(lo, hi int) {
	r, half := c.engine.newRows(), c.Width/2
	defer r.release()
	for i := lo; i < hi; i++ {
		first := i % c.tiles * c.perTile
		rows, angle := min(c.perTile, c.positions-first), first*c.Width
		at, n := i/c.tiles*c.Cosines.Len+angle, rows*c.Width
		x, y := r.read(0, c.X, at, n), r.target(1, c.Y, at, n)
		cosines, sines := kernel.Elements[T](c.Cosines)[angle:][:n], kernel.Elements[T](c.Sines)[angle:][:n]
		r.run(&r.Product, simd.Tile[T]{X: x, Y: cosines, Out: y, A: r.zeros[:], K: 1, Rows: 1, Cols: n})
		for _, to := range [...]int{0, half} {
			sine := to
			if c.Back {
				sine = half - to
			}
			r.run(&r.MulAdd, simd.Tile[T]{X: x[half-to:], Y: sines[sine:], Z: y[to:], Out: y[to:], Rows: rows, Cols: half, Stride: c.Width})
		}
		r.write(c.Y, at, y)
	}
}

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
	g.apply(pass[T]{kernel: &g.KeptProduct, x: g.of(c.x), y: operand{Buffer: bufferOf(kept)}, out: g.of(c.y), a: g.zeros[:], k: 1, next: g.prefetchAhead(c.x, c.y)})
}
