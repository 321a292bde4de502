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
	table, y, width := kernel.Elements[byte](c.Table), kernel.Elements[byte](c.Y), c.Width*c.Y.Type.Size()
	parallel.Ranges(c.IDs.Len, 4*grain/c.Width, func(lo, hi int) {
		for row := lo; row < hi; row++ {
			copy(y[row*width:][:width], table[int(c.IDs.Index(row))*width:])
		}
	})
	return nil
}

// gatherGrad gives each worker its own rows of the table, so that repeated ids
// add up in one order whatever the number of workers.
func (e engine[T]) gatherGrad(c kernel.GatherGrad) error {
	rows := c.DTable.Len / c.Width
	if err := checkIDs(c.IDs, rows); err != nil {
		return err
	}
	dTable, dy, one := kernel.Elements[T](c.DTable), kernel.Elements[T](c.DY), []T{1}
	parallel.Ranges(rows, max(4*grain/c.Width, rows/parallel.Workers()), func(lo, hi int) {
		clear(dTable[lo*c.Width : hi*c.Width])
		t := &simd.Tile[T]{A: one, B: one, Rows: 1, Cols: c.Width}
		for row := range c.IDs.Len {
			if id := int(c.IDs.Index(row)); id >= lo && id < hi {
				sum := dTable[id*c.Width:][:c.Width]
				t.X, t.Y, t.Out = sum, dy[row*c.Width:][:c.Width], sum
				e.Blend.Rows(t)
			}
		}
	})
	return nil
}
