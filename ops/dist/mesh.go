package dist

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/mpi"
)

// Axis is an axis of a mesh. A Size of −1 takes the ranks that the others leave.
type Axis struct {
	Name string
	Size int
}

// Mesh lays the ranks out along named axes. The last axis has neighbouring ranks, so it suits the one that sends most.
type Mesh struct {
	world          *World
	names          []string
	sizes, indices []int
}

// Mesh lays out the world. The sizes must multiply to the number of ranks.
func (w *World) Mesh(axes ...Axis) (_ *Mesh, err error) {
	defer named("dist.Mesh", &err)
	if err := w.agree(fmt.Sprint("the mesh ", axes)); err != nil {
		return nil, err
	}
	m := &Mesh{world: w, indices: make([]int, len(axes))}
	for i, a := range axes {
		if a.Name == "" || slices.Contains(m.names, a.Name) {
			return nil, fmt.Errorf("axis %d is named %q; want a name of its own", i, a.Name)
		}
		m.names, m.sizes = append(m.names, a.Name), append(m.sizes, a.Size)
	}
	if free := slices.Index(m.sizes, -1); free >= 0 {
		m.sizes[free] = 1
		m.sizes[free] = kernel.Quotient(w.Size(), m.sizes)
	}
	if kernel.Quotient(w.Size(), m.sizes) != 1 {
		return nil, fmt.Errorf("the axes %v do not multiply to the number of ranks, %d", axes, w.Size())
	}
	for i, stride := range kernel.PackedStrides(m.sizes) {
		m.indices[i] = w.Rank() / stride % m.sizes[i]
	}
	return m, nil
}

// Size is the number of ranks along an axis, or 0 if there is no such axis.
func (m *Mesh) Size(axis string) int {
	if i := slices.Index(m.names, axis); i >= 0 {
		return m.sizes[i]
	}
	return 0
}

// Index is this rank's place along an axis, or −1 if there is no such axis.
func (m *Mesh) Index(axis string) int {
	if i := slices.Index(m.names, axis); i >= 0 {
		return m.indices[i]
	}
	return -1
}

func (m *Mesh) String() string { return fmt.Sprint(m.names, m.sizes) }

func (m *Mesh) check(axes []string) error {
	if m == nil || m.world == nil {
		return errors.New("the mesh does not come from World.Mesh")
	}
	for i, axis := range axes {
		if m.Size(axis) == 0 {
			return fmt.Errorf("the mesh has no axis %q, only %q", axis, m.names)
		}
		if slices.Contains(axes[:i], axis) {
			return fmt.Errorf("the mesh axis %q is named twice", axis)
		}
	}
	return m.world.usable()
}

// along returns the ranks that differ from this one only along some axes. The ranks must have agreed on those.
func (m *Mesh) along(axes ...string) (*group, error) {
	w, spanned := m.world, make([]bool, len(m.names))
	colour, index, size := 0, 0, 1
	for i, name := range m.names {
		spanned[i] = slices.Contains(axes, name)
		if spanned[i] {
			index, size = index*m.sizes[i]+m.indices[i], size*m.sizes[i]
		} else {
			colour = colour*m.sizes[i] + m.indices[i]
		}
	}
	newComm := func() (mpi.Comm, error) {
		if size == 1 {
			return mpi.Comm{Size: 1}, nil
		}
		return w.comm.Split(colour, index)
	}
	key := fmt.Sprint(m.sizes, spanned)
	if w.groups[key] == nil {
		checks, err := newComm()
		if err != nil {
			return nil, err
		}
		w.groups[key] = &members{world: w, name: key, checks: checks, links: map[kernel.Executor]kernel.Link{}}
	}
	all := w.groups[key]
	if len(all.lanes) < lanes {
		comm, err := newComm()
		if err != nil {
			return nil, err
		}
		all.lanes = append(all.lanes, comm)
	}
	all.dealt++
	return &group{all, w.history.latest().number, all.lanes[(all.dealt-1)%lanes]}, nil
}
