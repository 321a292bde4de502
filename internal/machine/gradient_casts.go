package machine

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/program"
	"github.com/fusegrad/fusegrad/internal/value"
)

// sinkGradientCasts moves to the end of the program the instructions that only widen a kept gradient,
// in the order of m.gradientCasts. A solver can read what they read, so Train leaves them pending.
func (m *Machine) sinkGradientCasts(bytes int) {
	gradients := map[*program.Value]*value.Resident{}
	for _, r := range m.results {
		if r.resident != nil && !r.slot.External && native.IsInputGradient(r.node) {
			gradients[r.slot.Value] = r.resident
		}
	}
	for _, in := range m.program {
		for _, v := range in.Reads {
			delete(gradients, v)
		}
	}
	var casts, rest program.Program
	for _, in := range m.program {
		if !widens(in) || gradients[in.Writes[0]] == nil {
			rest = append(rest, in)
			continue
		}
		casts, m.gradientCasts = append(casts, in), append(m.gradientCasts, gradients[in.Writes[0]])
	}
	if !m.adoptIfNoLarger(slices.Concat(rest, casts), bytes) {
		m.gradientCasts = nil
	}
}

// widens reports whether in only casts a part of a half temporary to all of a float32 value.
func widens(in program.Instruction) bool {
	if in.Ordered || len(in.Reads) != 1 || len(in.Writes) != 1 || in.Reads[0].Role != program.Temporary {
		return false
	}
	write := standIn(in.Writes[0], 1)
	cast, ok := in.Op.Call([]kernel.Buffer{standIn(in.Reads[0], 0)}, []kernel.Buffer{write}).(kernel.Cast)
	return ok && cast.Src.Type.IsHalf() && cast.Dst == write && write.Type == kernel.Float32
}

func (m *Machine) locateNarrowGradients() {
	for i, s := range m.steps[len(m.steps)-len(m.gradientCasts):] {
		cast := s.Op.Call([]kernel.Buffer{*s.places[0]}, []kernel.Buffer{*s.places[1]}).(kernel.Cast)
		m.gradientCasts[i].Deferred, m.gradientCasts[i].Narrow = m.deferred, cast.Src
	}
}
