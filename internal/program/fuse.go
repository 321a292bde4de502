package program

import "slices"

// Fuse joins Maps, so that a chain of elementwise work is one pass over memory. Where a backward
// chain would read many values of a forward one, it computes them again from that one's inputs.
func Fuse(p Program) Program {
	f := fuser{editor{slices.Clone(p), usesOf(p)}}
	for _, phase := range []func(i int) bool{f.takeProducer, f.joinNeighbour, f.repeatProducer} {
		for i := range f.Program {
			for again := f.Program[i].computeType() != 0; again; {
				again = phase(i) && f.Program[i].Op != nil
			}
		}
	}
	return f.finished()
}

// fuser's phases each try one change to the Map at i, and report whether they made one.
type fuser struct{ editor }

// producers lists the Maps whose outputs the one at i reads, and that it could join, the latest first.
func (f fuser) producers(i int) (found []int) {
	for _, v := range f.Program[i].Reads {
		if at, ok := f.writer[v]; ok && !slices.Contains(found, at) && joinable(f.Program[at], f.Program[i]) {
			found = append(found, at)
		}
	}
	slices.Sort(found)
	slices.Reverse(found)
	return found
}

func (f fuser) takeProducer(i int) bool {
	return slices.ContainsFunc(f.producers(i), func(producer int) bool { return f.canSink(producer, i) && f.merge(producer, i, i) })
}

// joinNeighbour looks a little way back for a Map that shares a large operand.
func (f fuser) joinNeighbour(i int) bool {
	const window = 6
	second := f.Program[i]
	for at, seen := i-1, 0; at >= 0 && seen < window; at-- {
		first := f.Program[at]
		if first.Op == nil {
			continue
		}
		seen++
		if !joinable(first, second) {
			continue
		}
		shares := slices.ContainsFunc(second.Reads, func(v *Value) bool {
			return v.Len() == second.Writes[0].Len() && (slices.Contains(first.Reads, v) || slices.Contains(first.Writes, v))
		})
		if shares && (f.canSink(at, i) && f.merge(at, i, i) || f.canHoist(at, i) && f.merge(at, i, at)) {
			return true
		}
	}
	return false
}

// canSink reports whether the Map at first can wait until second.
func (f fuser) canSink(first, second int) bool {
	in := f.Program[first]
	for _, v := range in.Writes {
		if readers := f.readers[v]; len(readers) > 0 && readers[0] < second {
			return false
		}
	}
	// Its inputs would live longer. In a long sum of gradients, that would be all the terms at once.
	prolonged := slices.DeleteFunc(distinct(in.Reads), func(v *Value) bool { return v.Role != Temporary || f.lastRead(v) >= second })
	return bytesOf(prolonged) <= 2*bytesOf(in.Writes) || !slices.ContainsFunc(f.Program[first:second], func(between Instruction) bool {
		return between.Op != nil && between.computeType() == 0
	})
}

// canHoist reports whether the Map at second could run at first.
func (f fuser) canHoist(first, second int) bool {
	return !slices.ContainsFunc(f.Program[second].Reads, func(v *Value) bool { return f.writer[v] > first })
}

// merge replaces two Maps by one at the position of either, unless that would be too large.
func (f fuser) merge(first, second, at int) bool {
	writes := slices.DeleteFunc(slices.Clone(f.Program[first].Writes), func(v *Value) bool { return f.onlyFor(v, second) })
	joined := join(append(writes, f.Program[second].Writes...), f.Program[first], f.Program[second])
	if !fits(joined) {
		return false
	}
	f.set(first, Instruction{})
	f.set(second, Instruction{})
	f.set(at, joined)
	return true
}

// repeatProducer has a Map compute what an earlier one stores only for it, if it then reads no more than it saves.
func (f fuser) repeatProducer(i int) bool {
	in := f.Program[i]
	for _, at := range f.producers(i) {
		producer := f.Program[at]
		saved := slices.DeleteFunc(slices.Clone(producer.Writes), func(v *Value) bool { return !f.onlyFor(v, i) })
		if len(saved) == 0 {
			continue
		}
		repeated := join(saved, producer)
		repeated.Nodes = nil
		joined := join(in.Writes, repeated, in)
		added := slices.DeleteFunc(distinct(joined.Reads), func(v *Value) bool { return slices.Contains(in.Reads, v) })
		if fits(joined) && bytesOf(added) < 2*bytesOf(saved) {
			f.set(i, joined)
			return true
		}
	}
	return false
}
