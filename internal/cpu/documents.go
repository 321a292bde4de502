package cpu

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func documentSpans(c kernel.DocumentSpans) error {
	lent := borrow(c.Length * kernel.Int64.Size())
	defer lentScratch.Put(lent)
	room := kernel.Elements[int64](lent.Slice(0, c.Length*kernel.Int64.Size()).As(kernel.Int64))
	for row := range c.IDs.Len / c.Length {
		ids, spans := c.IDs.Slice(row*c.Length, c.Length), kernel.Elements[int32](c.Spans)[2*row*c.Length:]
		runs := room[:0]
		for start, end := 0, 0; start < c.Length; start = end {
			id := ids.Index(start)
			for end < c.Length && ids.Index(end) == id {
				end++
			}
			for i := start; i < end; i++ {
				spans[2*i], spans[2*i+1] = int32(start), int32(end)
			}
			runs = append(runs, id)
		}
		slices.Sort(runs)
		if len(slices.Compact(runs)) < len(runs) {
			return firstReturn(ids, row)
		}
	}
	return nil
}

// firstReturn finds the earliest id that begins a second run, which there must be.
func firstReturn(ids kernel.Buffer, row int) error {
	ended := map[int64]bool{}
	for i := 1; ; i++ {
		id, last := ids.Index(i), ids.Index(i-1)
		if ended[id] {
			return kernel.DocumentError{ID: id, Row: row, Position: i}
		}
		ended[last] = id != last
	}
}
