package program

import "slices"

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
