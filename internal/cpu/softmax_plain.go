package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A plain group is short rows of T, under no mask but a causal one. Describing general passes would take
// a quarter of its time, so its passes change one tile in place. The bits are the same.

func (g *group[T]) isPlain(t kernel.Type) bool {
	return t == typeOf[T]() && g.ahead != 0 && g.stride <= chunk
}

// plainRows is the group's part of a tensor.
func (g *group[T]) plainRows(b *kernel.Buffer) []T {
	_, end := g.extent(0, g.length)
	return kernel.Elements[T](*b)[g.offset:][:end]
}

// plainTile has the group's shape, parameters of 0, and nothing to prefetch.
func (g *group[T]) plainTile() *simd.Tile[T] {
	t := &g.tile
	t.Rows, t.Cols, t.Stride, t.NextSize = g.count, g.length, g.stride, 0
	t.A, t.B, t.C, t.Y, t.Z, t.Acc = g.zeros[:], g.zeros[:], g.zeros[:], nil, nil, nil
	return t
}

// fetchPlain has the tile prefetch so many elements ahead of the group.
func (g *group[T]) fetchPlain(first, second *kernel.Buffer, ahead int) {
	skip := uintptr((g.offset + ahead) * sizeOf[T]())
	g.tile.Next, g.tile.NextToo, g.tile.NextSize = uintptr(first.Host)+skip, uintptr(second.Host)+skip, sizeOf[T]()
}

// widerAhead is where to prefetch for the columns that the next group of causal rows sees besides.
func (g *group[T]) widerAhead() int { return g.ahead + g.count }

// normalizePlain is normalize. Under a mask it refuses a group that holds NaN, and then has written nothing.
func (g *group[T]) normalizePlain(input, output *kernel.Buffer, scale float64) (done bool) {
	x, y := g.plainRows(input), g.plainRows(output)
	t, terms, streams := g.plainTile(), g.chunks[0][:len(x)], g.streamsWith(&g.Affine) && input.Host != output.Host
	shifts := g.constant(&g.a, lowest(scale))
	t.X, t.Out = x, terms
	if g.masking != nil && g.masking.Any() && g.setLastVisible(g.b[:g.count], 0, g.length) {
		t.Y, t.A, t.C = g.masks.numberedColumns(g.stride), g.b[:], shifts
		g.Hide.Rows(t)
		t.X, t.C = terms, g.zeros[:]
	}
	t.Acc = shifts
	g.peakKernel(scale).Rows(t)
	g.zeroEmptyShifts(scale)

	sums := g.acc[:g.count]
	clear(sums)
	t.A, t.Acc, t.K = shifts, sums, T(scale*math.Log2E)
	g.fetchPlain(input, input, g.ahead)
	g.ExpStore.Rows(t)
	for i, sum := range sums {
		if math.IsNaN(float64(sum)) && g.masking != nil {
			return false
		}
		if sum != 0 {
			sums[i] = 1 / sum
		}
	}

	t.X, t.Out, t.A, t.B = terms, y, g.zeros[:], sums
	if streams {
		g.fetchPlain(input, input, g.widerAhead())
		g.Affine.Stream(t)
	} else {
		g.fetchPlain(output, output, g.ahead)
		g.Affine.Rows(t)
	}
	return true
}

// gradientPlain is gradient.
func (g *group[T]) gradientPlain(total, combine *simd.Kernel[T], c *kernel.SoftMaxGrad) {
	t, sums := g.plainTile(), g.acc[:g.count]
	streams := g.streamsWith(combine) && c.DX.Host != c.DY.Host
	clear(sums)
	t.X, t.Y, t.Out, t.Acc, t.K = g.plainRows(&c.DY), g.plainRows(&c.Y), g.plainRows(&c.DX), sums, T(c.Scale)
	if streams {
		g.fetchPlain(&c.DY, &c.Y, g.ahead)
	} else {
		g.fetchPlain(&c.DX, &c.DX, g.ahead)
	}
	total.Rows(t)
	t.A = sums
	if streams {
		g.fetchPlain(&c.DY, &c.Y, g.widerAhead())
		combine.Stream(t)
	} else {
		g.fetchPlain(&c.DY, &c.Y, g.ahead)
		combine.Rows(t)
	}
}

// clearPlain zeroes the columns that have been trimmed.
func (g *group[T]) clearPlain(output *kernel.Buffer) {
	t := g.plainTile()
	t.X, t.Out, t.Cols = g.zeros[:], kernel.Elements[T](*output)[g.offset:][g.length:g.count*g.stride], g.stride-g.length
	if g.streamsWith(&g.Affine) {
		g.Affine.Stream(t)
		return
	}
	g.fetchPlain(output, output, g.ahead+g.length)
	g.Affine.Rows(t)
}
