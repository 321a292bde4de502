package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func (e engine[T]) activate(c kernel.Activate) {
	formula := [...]*simd.Kernel[T]{&e.GELU, &e.GELUGrad, &e.SwiGLU, &e.SwiGLUGrad}[c.Func]
	e.sweepElements(c.Out.Len, func(g *group[T]) {
		p := pass[T]{kernel: formula, x: g.of(c.X), out: g.of(c.Out), next: g.soon(c.X, c.Out)}
		if c.Y.Present() {
			p.y, p.next = g.of(c.Y), g.soon(c.X, c.Y)
		}
		if c.Z.Present() {
			p.z = g.of(c.Z)
		}
		g.apply(p)
	})
}

func (e engine[T]) rotate(c kernel.Rotate) {
	positions, half, perTile := c.Cosines.Len/c.Width, c.Width/2, min(max(chunk/c.Width, 1), maxLines)
	tiles := kernel.CeilDiv(positions, perTile)
	parallel.Ranges(c.X.Len/c.Cosines.Len*tiles, grain/(min(perTile, positions)*c.Width), func(lo, hi int) {
		r := e.newRows()
		defer r.release()
		for i := lo; i < hi; i++ {
			first := i % tiles * perTile
			rows, angle := min(perTile, positions-first), first*c.Width
			at, n := i/tiles*c.Cosines.Len+angle, rows*c.Width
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
	})
}

func (e engine[T]) dropout(c kernel.Dropout) {
	const low = 1<<kernel.DrawBits - 1
	base, least := kernel.Scramble(kernel.Scramble(uint64(c.Seed.Index(0)))+c.Stream), uint64(c.Least())
	factors := [2]T{0, T(1 / (1 - c.Rate))}
	e.sweepElements(c.Y.Len, func(g *group[T]) {
		kept := g.area(0, chunk)
		for i, next := 0, base+uint64(g.offset/2); i < g.length; i, next = i+2, next+1 {
			draws := kernel.Scramble(next)
			kept[i], kept[i+1] = factors[(least-1-draws&low)>>63], factors[(least-1-draws>>32&low)>>63]
		}
		g.apply(pass[T]{kernel: &g.KeptProduct, x: g.of(c.X), y: operand{Buffer: bufferOf(kept)}, out: g.of(c.Y), a: g.zeros[:], k: 1, next: g.soon(c.X, c.Y)})
	})
}
