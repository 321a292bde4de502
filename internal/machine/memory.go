package machine

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

const (
	blockAlignment = 256
	scalarStride   = 16 // kernels take 16-byte alignment for granted
)

// slot is where one value lies during a run.
type slot struct {
	spec     value.Spec
	buffer   kernel.Buffer
	scalar   int  // its place in the scalar block, or −1
	external bool // a kept input, which has memory of its own
	constant bool
	outlives bool // the run

	lastRead int
	block    *block
}

// block is memory that is in use from one step to another, by one slot or by
// several that take it over from one another.
type block struct {
	bytes, first, last int
	offset             int
	buffer             kernel.Buffer
}

func scalarAt(scalars kernel.Buffer, s *slot) kernel.Buffer {
	return scalars.Slice(s.scalar*scalarStride, s.spec.Type().Size()).As(s.spec.Type())
}

func (s *slot) bytes() int { return s.spec.Len() * s.spec.Type().Size() }

// lifetimes gives every pooled slot its block.
func (p *program) lifetimes() (blocks []*block) {
	for i, st := range p.steps {
		for _, s := range st.reads {
			s.lastRead = i
		}
	}
	occupy := func(s *slot, first int, taken *block) {
		if s.scalar >= 0 || s.external {
			return
		}
		if s.block = taken; taken == nil {
			s.block = &block{bytes: s.bytes(), first: first}
			blocks = append(blocks, s.block)
		}
		if s.block.last = max(s.lastRead, first); s.outlives || s.constant {
			s.block.last = len(p.steps)
		}
	}
	for _, in := range p.inputs {
		occupy(in.slot, 0, nil)
	}
	for _, c := range p.constants {
		occupy(c.slot, 0, nil)
	}
	for i, st := range p.steps {
		for j, s := range st.writes {
			var taken *block
			if j == len(st.writes)-1 && st.takesOver(i, s) {
				taken = st.over.block
			}
			occupy(s, i, taken)
		}
	}
	return blocks
}

func (st *step) takesOver(position int, write *slot) bool {
	over := st.over
	if over == nil || over.block == nil || over.block.last != position || over.bytes() != write.bytes() {
		return false
	}
	first := slices.Index(st.reads, over)
	return !slices.Contains(st.reads[first+1:], over)
}

// place puts the largest blocks first, each at the lowest offset that is free
// for its whole life, and returns the size of the arena.
func place(blocks []*block) (size int) {
	slices.SortStableFunc(blocks, func(a, b *block) int { return cmp.Compare(b.bytes, a.bytes) })
	var placed []*block // by offset
	for _, b := range blocks {
		for _, other := range placed {
			if other.first > b.last || other.last < b.first {
				continue
			}
			if b.offset+b.bytes <= other.offset {
				break
			}
			end := other.offset + other.bytes
			b.offset = max(b.offset, (end+blockAlignment-1)/blockAlignment*blockAlignment)
		}
		at, _ := slices.BinarySearchFunc(placed, b, func(a, b *block) int { return cmp.Compare(a.offset, b.offset) })
		placed = slices.Insert(placed, at, b)
		size = max(size, b.offset+b.bytes)
	}
	return size
}

func (m *Machine) allocate(unpooled bool) (err error) {
	alloc := func(bytes int) (b kernel.Buffer) {
		if err == nil && bytes > 0 {
			if b, err = m.device.Alloc(kernel.Uint8, bytes); err == nil {
				m.memory = append(m.memory, b)
			}
		}
		return b
	}
	blocks := m.lifetimes()
	m.scalarBlock = alloc(m.scalars * scalarStride)
	if unpooled {
		for _, b := range blocks {
			b.buffer = alloc(b.bytes)
		}
	} else if arena := alloc(place(blocks)); err == nil {
		for _, b := range blocks {
			b.buffer = arena.Slice(b.offset, b.bytes)
		}
	}
	if err != nil {
		return fmt.Errorf("the graph's values do not fit: %w", err)
	}
	for _, s := range m.order {
		switch {
		case s.scalar >= 0:
			s.buffer = scalarAt(m.scalarBlock, s)
		case s.block != nil:
			s.buffer = s.block.buffer.As(s.spec.Type())
		}
	}
	for _, in := range m.inputs {
		in.staging = in.slot.buffer
	}
	return nil
}
