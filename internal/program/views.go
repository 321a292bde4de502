package program

import "slices"

// FoldViews removes copies. A reshape becomes its source, and a Map reads
// through a broadcast, a transpose or a slice in place of a copy of it.
func FoldViews(p Program) Program { return DropDeadCode(readThroughViews(elideReshapes(p))) }

func elideReshapes(p Program) Program {
	aliases := map[*Value]*Value{}
	var resolve func(*Value) *Value
	resolve = func(v *Value) *Value {
		if other, ok := aliases[v]; ok {
			return resolve(other)
		}
		return v
	}
	var kept Program
	for _, in := range p {
		view, ok := in.asView()
		if !ok || !view.plain() || in.Reads[0].Len() != in.Writes[0].Len() {
			kept = append(kept, in)
			continue
		}
		src, dst := resolve(in.Reads[0]), in.Writes[0]
		switch {
		case dst.Role == Temporary:
			aliases[dst] = src
		case src.Role == Temporary:
			aliases[src] = dst
		default: // a result needs memory of its own, since solvers change gradients
			kept = append(kept, in)
		}
	}
	for i, in := range kept {
		kept[i] = in.renamed(resolve)
	}
	return kept
}

func readThroughViews(p Program) Program {
	p = slices.Clone(p)
	u := usesOf(p)
	for i, in := range p {
		m, isMap := in.Op.(Map)
		if !isMap {
			continue
		}
		in.Reads, m.Views = slices.Clone(in.Reads), slices.Clone(m.Views)
		for j, v := range in.Reads {
			writer, written := u.writer[v]
			if !written {
				continue
			}
			inner, isView := p[writer].asView()
			// A transpose is slow to read, so it is not read twice.
			if !isView || len(u.readers[v]) > 1 && !inner.inOrder() {
				continue
			}
			view, ok := m.Views[j].through(inner)
			if m.Views[j].plain() && v.Len() == in.Writes[0].Len() {
				view, ok = inner, true
			}
			// Only a Map that computes can both convert and follow a layout.
			if _, moves := in.asView(); ok && (moves || in.computeType() != 0) {
				in.Reads[j], m.Views[j] = p[writer].Reads[0], view
			}
		}
		in.Op = m
		p[i] = in
	}
	return p
}

// inOrder reports whether v's innermost axis repeats an element or runs along memory.
func (v View) inOrder() bool { return v.Packed() || v.Strides[len(v.Strides)-1] <= 1 }
