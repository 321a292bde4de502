package program

import (
	"maps"
	"slices"
)

// editor changes a program in place. It leaves a zero Instruction where it takes one away, so that positions hold.
type editor struct {
	Program
	uses
}

func (e editor) set(i int, in Instruction) {
	e.remove(i, e.Program[i])
	e.Program[i] = in
	e.add(i, in)
}

// room is the positions that withRoom gives each instruction.
const room = 4

// withRoom returns an editor of a copy of p, with gaps for splice to fill.
func withRoom(p Program) editor {
	var spaced Program
	for _, in := range p {
		if in.Op != nil {
			spaced = append(append(spaced, in), make(Program, room-1)...)
		}
	}
	return editor{spaced, usesOf(spaced)}
}

// splice replaces the instructions at some positions, and puts the stretch that they span in order again. Nothing
// else moves unless the gaps run out, so the time does not grow with the program. It fails if there is a cycle.
func (e *editor) splice(replacements map[int]Program) bool {
	positions := slices.Sorted(maps.Keys(replacements))
	lo, hi := positions[0], positions[len(positions)-1]+1
	for hi < len(e.Program) && e.Program[hi].Op == nil {
		hi++
	}
	var stretch Program
	for i := lo; i < hi; i++ {
		if replacement, ok := replacements[i]; ok {
			stretch = append(stretch, replacement...)
		} else if e.Program[i].Op != nil {
			stretch = append(stretch, e.Program[i])
		}
	}
	stretch, ok := sorted(stretch)
	if !ok {
		return false
	}
	if len(stretch) > hi-lo {
		*e = withRoom(slices.Concat(e.Program[:lo], stretch, e.Program[hi:]))
		return true
	}
	for i := lo; i < hi; i++ {
		e.set(i, Instruction{})
	}
	for i, in := range stretch {
		e.set(lo+i*(hi-lo)/len(stretch), in)
	}
	return true
}

// onlyFor reports whether nothing needs v but the instruction at i.
func (e editor) onlyFor(v *Value, i int) bool {
	return v.Role == Temporary && slices.Equal(e.readers[v], []int{i})
}

func (e editor) finished() Program {
	return DropDeadCode(slices.DeleteFunc(e.Program, func(in Instruction) bool { return in.Op == nil }))
}

// sorted delays each instruction until what it reads has been written. It fails if there is a cycle.
func sorted(p Program) (Program, bool) {
	u := usesOf(p)
	followers, awaited := make([][]int, len(p)), make([]int, len(p))
	follow := func(first, second int) {
		followers[first] = append(followers[first], second)
		awaited[second]++
	}
	lastOrdered := -1
	for i, in := range p {
		for _, v := range in.Reads {
			if writer, ok := u.writer[v]; ok {
				follow(writer, i)
			}
		}
		if in.Ordered && lastOrdered >= 0 {
			follow(lastOrdered, i)
		}
		if in.Ordered {
			lastOrdered = i
		}
	}
	var result Program
	for next := range p {
		if awaited[next] > 0 {
			continue
		}
		for ready := []int{next}; len(ready) > 0; {
			i := ready[0]
			result, ready = append(result, p[i]), ready[1:]
			for _, follower := range followers[i] {
				awaited[follower]--
				if awaited[follower] == 0 && follower < next {
					ready = append(ready, follower)
				}
			}
			slices.Sort(ready)
		}
	}
	return result, len(result) == len(p)
}
