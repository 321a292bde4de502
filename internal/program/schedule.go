package program

import "slices"

// Schedule reorders p so that fewer bytes are in use at once. An instruction that frees more than it
// takes runs as soon as it can, and one that reads only inputs waits until it is needed.
func Schedule(p Program) Program {
	s := scheduler{from: p, uses: usesOf(p), done: make([]bool, len(p)), after: make([][]int, len(p)), unread: map[*Value]int{}}
	lastOrdered := -1
	for i, in := range p {
		for _, v := range distinct(in.Reads) {
			s.unread[v]++
			if writer, ok := s.writer[v]; ok {
				s.after[i] = append(s.after[i], writer)
			}
		}
		if in.Ordered && lastOrdered >= 0 {
			s.after[i] = append(s.after[i], lastOrdered)
		}
		if in.Ordered {
			lastOrdered = i
		}
	}
	for i, in := range p {
		if len(s.after[i]) > 0 || in.Ordered {
			s.emit(i)
		}
	}
	for i := range p {
		s.emit(i)
	}
	if peak(s.to) > peak(p) {
		return p
	}
	return s.to
}

type scheduler struct {
	from, to Program
	uses
	after  [][]int // what each instruction must follow
	done   []bool
	unread map[*Value]int // how many readers have yet to run
}

func (s *scheduler) emit(i int) {
	for _, earlier := range s.after[i] {
		if !s.done[earlier] {
			s.emit(earlier)
		}
	}
	if s.done[i] {
		return
	}
	in := s.from[i]
	s.done[i] = true
	s.to = append(s.to, in)
	affected := slices.Clone(in.Writes)
	for _, v := range distinct(in.Reads) {
		s.unread[v]--
		if s.unread[v] == 1 {
			affected = append(affected, v)
		}
	}
	for _, v := range affected {
		for _, reader := range s.readers[v] {
			if s.freesMemory(reader) {
				s.emit(reader)
			}
		}
	}
}

// freesMemory reports whether instruction i could run now, and would leave less in use.
func (s *scheduler) freesMemory(i int) bool {
	if s.done[i] || slices.ContainsFunc(s.after[i], func(earlier int) bool { return !s.done[earlier] }) {
		return false
	}
	freed := slices.DeleteFunc(distinct(s.from[i].Reads), func(v *Value) bool { return v.Role != Temporary || s.unread[v] > 1 })
	return bytesOf(freed) > bytesOf(s.from[i].Writes)
}
