package machine

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
	"github.com/fusegrad/fusegrad/internal/value"
)

const scalarStride = 16 // kernels take 16-byte alignment for granted

// slot is a node's value in the program, and where that lies during a run.
type slot struct {
	*program.Value
	spec   value.Spec
	buffer kernel.Buffer
	scalar int // its place in the scalar block, or −1
}

func scalarAt(scalars kernel.Buffer, s *slot) kernel.Buffer {
	return scalars.Slice(s.scalar*scalarStride, s.Type.Size()).As(s.Type)
}

// allocate finds memory for every value but the inputs that have their own.
func (m *Machine) allocate(unpooled bool) (err error) {
	alloc := func(bytes int) (b kernel.Buffer) {
		if err != nil || bytes == 0 {
			return b
		}
		b, err = m.device.Alloc(kernel.Uint8, bytes)
		if err == nil {
			m.memory = append(m.memory, b)
		}
		return b
	}
	plan := program.Plan(m.program)
	m.intermediates = plan.Intermediate() + m.halfCopyBytes()
	m.scalarBlock = alloc(m.scalars * scalarStride)
	var arena kernel.Buffer
	if !unpooled {
		arena = alloc(plan.Bytes)
	}
	m.places = map[*program.Value]*kernel.Buffer{}
	for _, block := range plan.Blocks {
		var memory kernel.Buffer
		if arena.Present() {
			memory = arena.Slice(block.Offset, block.Bytes)
		} else {
			memory = alloc(block.Bytes)
		}
		for _, v := range block.Values {
			m.places[v] = new(memory.As(v.Type))
		}
	}
	for _, s := range m.order {
		switch {
		case err != nil || s.Role == program.Temporary:
			continue
		case s.scalar >= 0:
			s.buffer = scalarAt(m.scalarBlock, s)
		case m.places[s.Value] != nil:
			s.buffer = *m.places[s.Value]
		case !s.External: // no instruction reads it
			s.buffer = alloc(s.Bytes()).As(s.Type)
		}
		m.places[s.Value] = &s.buffer
	}
	if err != nil {
		return fmt.Errorf("the graph's values do not fit: %w", err)
	}
	for _, in := range m.inputs {
		in.staging = in.slot.buffer
	}
	return nil
}

// Bytes is the device memory that the machine holds, apart from kept inputs.
func (m *Machine) Bytes() (n int) {
	for _, b := range m.memory {
		n += b.Bytes()
	}
	return n
}

// IntermediateBytes is the part of Bytes that a memory limit bounds.
func (m *Machine) IntermediateBytes() int { return m.intermediates }
