package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func (e engine[T]) rotate(c kernel.Rotate) {
	sequences := max(c.Sequences, 1)
	body := rotateBody[T]{Rotate: c, engine: e, positions: c.Cosines.Len / c.Width / sequences, heads: c.X.Len / c.Cosines.Len}
	// A tile is rows that lie together: some positions of one head, or with a single position, some heads.
	body.run = body.positions
	if body.acrossHeads() {
		body.run = body.heads
	}
	const tileElements = chunk / 2 // so that x, y, both tables and the next x and y fit the first-level cache
	body.perTile = min(max(tileElements/c.Width, 1), maxLines, body.run)
	body.tiles = kernel.CeilDiv(body.run, body.perTile)
	parallel.Loop(c.X.Len/c.Width/body.run*body.tiles, grain/(body.perTile*c.Width), body)
}

// rotateBody cuts each run of rows into so many tiles of perTile rows.
type rotateBody[T simd.Float] struct {
	kernel.Rotate
	engine              engine[T]
	positions, heads    int // of a sequence
	run, perTile, tiles int
}

func (c *rotateBody[T]) acrossHeads() bool { return c.positions == 1 && c.heads > 1 }

// The areas of scratch memory that a rotation uses.
const (
	rotatedArea = iota
	turnedArea
	cosinesArea
	sinesArea
	parityArea
	partnersArea
)

func (c *rotateBody[T]) Run(lo, hi int) {
	r := c.engine.newRows()
	defer r.release()
	var parity []T
	if c.Interleaved {
		parity = r.area(parityArea, c.perTile*c.Width)
		for i := range c.Width {
			parity[i] = T(i % 2)
		}
		repeatRow(parity, c.Width)
	}
	for i := lo; i < hi; i++ {
		first := i % c.tiles * c.perTile
		row, n := i/c.tiles*c.run+first, min(c.perTile, c.run-first)*c.Width
		x, y := r.read(rotatedArea, c.X, row*c.Width, n), r.target(turnedArea, c.Y, row*c.Width, n)
		cosines, sines := c.angles(r, cosinesArea, c.Cosines, row, n), c.angles(r, sinesArea, c.Sines, row, n)
		// Each pass prefetches a tensor's next tile.
		t, next := &r.tile, row+n/c.Width
		t.X, t.Y, t.Z, t.Out, t.A, t.K, t.Rows, t.Cols = x, cosines, nil, y, r.zeros[:], 1, 1, n
		t.Next, t.NextSize = rowAddress(&c.X, next, c.Width), c.X.Type.Size()
		t.NextToo = t.Next
		r.Product.Rows(t)
		if c.Interleaved {
			c.addNeighbours(r, x, sines, parity, y)
		} else {
			c.addHalves(r, x, sines, y, rowAddress(&c.Y, next, c.Width))
		}
		r.write(c.Y, row*c.Width, y)
	}
}

func rowAddress(b *kernel.Buffer, row, width int) uintptr {
	return uintptr(b.Host) + uintptr(row*width*b.Type.Size())
}

// angles returns n elements of a table, for a tile that begins at some row of X.
func (c *rotateBody[T]) angles(r rows[T], area int, table kernel.Buffer, row, n int) []T {
	sequence := row / (c.heads * c.positions)
	from := kernel.Elements[T](table)[(sequence*c.positions+row%c.positions)*c.Width:]
	if !c.acrossHeads() {
		return from[:n]
	}
	repeated := r.area(area, n)
	copy(repeated, from[:c.Width])
	repeatRow(repeated, c.Width)
	return repeated
}

// repeatRow fills s with copies of its first elements.
func repeatRow[T any](s []T, width int) {
	for done := width; done < len(s); done *= 2 {
		copy(s[done:], s[:done])
	}
}

// addHalves adds to each element of y its partner in x, which is in the other half, times its sine.
func (c *rotateBody[T]) addHalves(r rows[T], x, sines, y []T, next uintptr) {
	t, half := &r.tile, c.Pairs()
	t.Rows, t.Cols, t.Stride = len(y)/c.Width, half, c.Width
	for _, to := range [...]int{0, half} {
		sine := to
		if c.Back {
			sine = half - to
		}
		t.X, t.Y, t.Z, t.Out, t.Next = x[half-to:], sines[sine:], y[to:], y[to:], next+uintptr(to*t.NextSize)
		r.MulAdd.Rows(t)
	}
}

// addNeighbours is addHalves for interleaved pairs.
func (c *rotateBody[T]) addNeighbours(r rows[T], x, sines, parity, y []T) {
	n := len(y)
	partners := r.area(partnersArea, n)
	partners[0], partners[n-1] = x[1], x[n-2]
	if n > 2 {
		choose := simd.Kernel[T]{Rows: r.Functions.Select[0]}
		r.run(&choose, simd.Tile[T]{X: parity[1:], Y: x, Z: x[2:], Out: partners[1:], Rows: 1, Cols: n - 2})
	}
	if c.Back {
		negate := simd.Kernel[T]{Rows: r.Functions.Neg[0]}
		r.run(&negate, simd.Tile[T]{X: partners, Out: partners, Rows: 1, Cols: n})
	}
	r.run(&r.MulAdd, simd.Tile[T]{X: partners, Y: sines, Z: y, Out: y, Rows: n / c.Width, Cols: 2 * c.Pairs(), Stride: c.Width})
}
