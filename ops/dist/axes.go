package dist

import (
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
)

// knownAxes has one *adapter.Axis for each line of ranks, by its stride and size, whichever
// meshes it is part of. A process has at most one world of several ranks.
var knownAxes sync.Map

// axes returns some of the mesh's axes as solvers want them, without those of one rank. It sends nothing.
func (m *Mesh) axes(names []string) (axes adapter.Axes) {
	for i, stride := range kernel.PackedStrides(m.sizes) {
		if m.sizes[i] == 1 || !slices.Contains(names, m.names[i]) {
			continue
		}
		param.NoteRanks()
		known, _ := knownAxes.LoadOrStore([2]int{stride, m.sizes[i]}, &adapter.Axis{Stride: stride, Size: m.sizes[i], Sum: m.sumAlong(m.names[i])})
		axes = axes.With(known.(*adapter.Axis))
	}
	return axes
}

// sumAlong gives each op a group of its own, so that ranks which reach different ones are found out.
func (m *Mesh) sumAlong(axis string) func(op string, values []float64) error {
	groups := map[string]*group{}
	return func(op string, values []float64) error {
		if groups[op] == nil {
			if err := m.world.agree(fmt.Sprintf("the first sum of %s along %q", op, axis)); err != nil {
				return err
			}
			g, err := m.along(axis)
			if err != nil {
				return err
			}
			groups[op] = g
		}
		return cpu.Backend{}.Run(op, groups[op].Sum(kernel.Buffer{Type: kernel.Float64, Len: len(values), Host: unsafe.Pointer(&values[0])}))
	}
}
