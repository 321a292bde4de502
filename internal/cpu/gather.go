package cpu

import (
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
	table, y, width := kernel.Elements[byte](c.Table), kernel.Elements[byte](c.Y), c.Width*c.Y.Type.Size()
	parallel.Ranges(c.IDs.Len, 4*grain/c.Width, func(lo, hi int) {
		for row := lo; row < hi; row++ {
			copy(y[row*width:][:width], table[int(c.IDs.Index(row))*width:])
		}
	})
	return nil
}

func scatter(c kernel.Scatter) {
	table, y, width := kernel.Elements[byte](c.Table), kernel.Elements[byte](c.Y), c.Width*c.Y.Type.Size()
	parallel.Ranges(c.IDs.Len, 4*grain/c.Width, func(lo, hi int) {
		for row := lo; row < hi; row++ {
			copy(table[int(c.IDs.Index(row))*width:], y[row*width:][:width])
		}
	})
}

// gatherGrad gives each worker its own rows of the table, so that repeated ids
// add up in one order whatever the number of workers.
func (e engine[T]) gatherGrad(c kernel.GatherGrad) error {
	rows := c.DTable.Len / c.Width
	if err := checkIDs(c.IDs, rows); err != nil {
		return err
	}
	parallel.Ranges(rows, max(4*grain/c.Width, rows/parallel.Workers()), func(lo, hi int) {
		v := e.converter()
		defer e.scratch.put(v.scratch)
		if c.DTable.Type == typeOf[T]() {
			e.addRows(v, kernel.Elements[T](c.DTable)[lo*c.Width:hi*c.Width], c, lo)
			return
		}
		// A slab of the table at a time, so that each sum is rounded once.
		for step := max(slabElements/c.Width, 1); lo < hi; lo += step {
			sums := v.area(0, min(step, hi-lo)*c.Width)
			e.addRows(v, sums, c, lo)
			v.narrow(c.DTable, sums, span(lo*c.Width, len(sums)))
		}
	})
	return nil
}

const slabElements = 1 << 18

// addRows sets sums to the gradient of the table's rows from first on.
func (e engine[T]) addRows(v converter[T], sums []T, c kernel.GatherGrad, first int) {
	clear(sums)
	t, dy := &v.tile, v.area(1, c.Width)
	v.a[0] = 1
	t.Y, t.A, t.B, t.Rows, t.Cols = dy, v.a[:], v.a[:], 1, c.Width
	for row := range c.IDs.Len {
		if at := (int(c.IDs.Index(row)) - first) * c.Width; at >= 0 && at < len(sums) {
			v.widen(dy, c.DY, span(row*c.Width, c.Width))
			t.X, t.Out = sums[at:][:c.Width], sums[at:][:c.Width]
			e.Blend.Rows(t)
		}
	}
}
