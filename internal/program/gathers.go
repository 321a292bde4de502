package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// addGatherGradsInPlace adds the rows of an embedding's gradient to another gradient of the same table, as that
// of a tied output layer. Otherwise the whole table would be cleared, and then added.
func addGatherGradsInPlace(p Program, fuser kernel.Fuser) Program {
	e := editor{slices.Clone(p), usesOf(p)}
	for i, in := range p {
		if !in.isAddition() {
			continue
		}
		for j, v := range in.Reads {
			var d draft
			at, written := e.writer[v]
			c, ok := d.callOf(e.Program[at]).(kernel.GatherGrad)
			if !written || !ok || !e.onlyFor(v, i) || d.whole(c.DTable) != v || v.Type.IsHalf() {
				continue
			}
			other := in.Reads[1-j]
			c.DTable, c.Accumulate = d.buffer(in.Writes[0]), true
			if d.whole(c.DY) == other || !fuser.Takes(c) {
				continue
			}
			joined := d.instruction(kernel.Sequence{kernel.Copy{Src: d.buffer(other), Dst: c.DTable}, c}, "+add", e.Program[at], in)
			joined.Over = other
			e.set(at, Instruction{})
			e.set(i, joined)
			break
		}
	}
	return e.finished()
}
