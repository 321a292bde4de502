package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func checkIDs(ids kernel.Buffer, choices int) error {
	for row := range ids.Len {
		if id := ids.Index(row); id < 0 || id >= int64(choices) {
			return kernel.IndexError{Noun: "id", Value: id, Row: row, Choices: choices}
		}
	}
	return nil
}

func gather(c kernel.Gather) error {
	if err := checkIDs(c.IDs, c.Table.Len/c.Width); err != nil {
		return err
	}
	parallel.Loop(c.IDs.Len, 4*grain/c.Width, gatherBody(c))
	return nil
}

type gatherBody kernel.Gather

func (c *gatherBody) Run(lo, hi int) {
	table, y, width := kernel.Elements[byte](c.Table), kernel.Elements[byte](c.Y), c.Width*c.Y.Type.Size()
	for row := lo; row < hi; row++ {
		copy(y[row*width:][:width], table[int(c.IDs.Index(row))*width:])
	}
}

func scatter(c kernel.Scatter) { parallel.Loop(c.IDs.Len, 4*grain/c.Width, scatterBody(c)) }

type scatterBody kernel.Scatter

func (c *scatterBody) Run(lo, hi int) {
	table, y, width := kernel.Elements[byte](c.Table), kernel.Elements[byte](c.Y), c.Width*c.Y.Type.Size()
	for row := lo; row < hi; row++ {
		copy(table[int(c.IDs.Index(row))*width:], y[row*width:][:width])
	}
}

// gatherGrad gives each worker its own rows of the table, so that repeated ids
// add up in one order whatever the number of workers.
func (e engine[T]) gatherGrad(c kernel.GatherGrad) error {
	rows := c.DTable.Len / c.Width
	if err := checkIDs(c.IDs, rows); err != nil {
		return err
	}
	parallel.Loop(rows, max(4*grain/c.Width, rows/parallel.Workers()), gatherGradBody[T]{c, e})
	return nil
}

type gatherGradBody[T simd.Float] struct {
	kernel.GatherGrad
	engine engine[T]
}

// Run fills rows [lo, hi) of the table.
func (c *gatherGradBody[T]) Run(lo, hi int) {
	r := c.engine.newRows()
	defer r.release()
	if c.DTable.Type == typeOf[T]() {
		c.addRows(r, kernel.Elements[T](c.DTable)[lo*c.Width:hi*c.Width], lo)
		return
	}
	// A slab of the table at a time, so that each sum is rounded once.
	for step := max(slabElements/c.Width, 1); lo < hi; lo += step {
		sums := r.area(0, min(step, hi-lo)*c.Width)
		c.addRows(r, sums, lo)
		r.narrow(c.DTable, sums, span(lo*c.Width, len(sums)))
	}
}

const slabElements = 1 << 18

// addRows sets sums to the gradient of the table's rows from first on.
func (c *gatherGradBody[T]) addRows(r rows[T], sums []T, first int) {
	if !c.Accumulate {
		clear(sums)
	}
	t, dy := &r.tile, r.area(1, c.Width)
	r.a[0] = 1
	t.Y, t.A, t.B, t.Rows, t.Cols = dy, r.a[:], r.a[:], 1, c.Width
	for row := range c.IDs.Len {
		at := (int(c.IDs.Index(row)) - first) * c.Width
		if at >= 0 && at < len(sums) {
			r.widen(dy, c.DY, span(row*c.Width, c.Width))
			t.X, t.Out = sums[at:][:c.Width], sums[at:][:c.Width]
			r.Axpby.Rows(t)
		}
	}
}
