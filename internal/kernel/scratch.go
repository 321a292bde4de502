package kernel

// ScratchAlignment is that of each part of scratch memory. A GPU's fastest products need it.
const ScratchAlignment = 256

// Scratch cuts working memory into aligned parts. Without memory it only counts, and its parts have no address.
// So the code that lays some memory out can be run once to size it, and again to cut it.
type Scratch struct {
	Memory Buffer // of bytes
	Used   int
}

// Take gives the next part, which is absent if n is 0.
func (s *Scratch) Take(t Type, n int) Buffer {
	if n == 0 {
		return Buffer{}
	}
	part := Buffer{Type: t, Len: n}
	if s.Memory.Present() {
		part = s.Memory.Slice(s.Used, part.Bytes()).As(t)
	}
	s.Used += RoundUp(part.Bytes(), ScratchAlignment)
	return part
}

// ScratchBytes is how much memory layOut takes.
func ScratchBytes(layOut func(*Scratch)) int {
	var s Scratch
	layOut(&s)
	return s.Used
}
