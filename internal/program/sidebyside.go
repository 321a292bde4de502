package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// WriteSideBySide removes a Concat of one Map's outputs, by having the Map write them in their places.
// That Map then joins no other, so this comes after Fuse.
func WriteSideBySide(p Program) Program {
	e := editor{slices.Clone(p), usesOf(p)}
	for i, in := range p {
		c, isConcat := in.Op.(Concat)
		if !isConcat || !c.isWorthWritingInto() || len(distinct(in.Reads)) < len(in.Reads) {
			continue
		}
		at := e.writer[in.Reads[0]]
		writer := e.Program[at]
		m, isMap := writer.Op.(Map)
		staysApart := func(v *Value) bool {
			return !slices.Contains(writer.Writes, v) || !e.onlyFor(v, i) || v.Len() != c.Rows*c.Widths[0]
		}
		if !isMap || m.isIdentity() || slices.ContainsFunc(in.Reads, staysApart) || slices.ContainsFunc(c.Views, func(v View) bool { return !v.plain() }) {
			continue
		}
		var d draft
		call := m.Call(d.buffers(writer.Reads), d.buffers(writer.Writes)).(kernel.Map)
		call.OutLayouts = make([]kernel.Layout, len(call.Out))
		for j, v := range in.Reads {
			output, part := slices.Index(writer.Writes, v), c.part(j)
			call.Out[output], call.OutLayouts[output] = d.buffer(in.Writes[0]).From(part.Offset), part.Layout
		}
		e.set(i, Instruction{})
		e.set(at, d.instruction(call, " side by side", writer, in))
	}
	return e.finished()
}

// isWorthWritingInto reports whether c's parts are equally wide, and wide enough for a Map to take a row at a time.
func (c Concat) isWorthWritingInto() bool {
	const narrowest = 256
	return c.Rows > 1 && slices.Min(c.Widths) >= narrowest && slices.Min(c.Widths) == slices.Max(c.Widths)
}
