package dist

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Spec names, for each axis of a tensor, the mesh axis that it is cut along. An
// empty name, or none, leaves it whole. Along the other mesh axes the tensor is repeated.
type Spec []string

// Partition is the shape of a whole tensor, and how it is cut into one shard for each rank.
// Where a size does not divide evenly, the first ranks get one more.
type Partition struct {
	mesh         *Mesh
	whole        []int
	spec         Spec
	start, shard []int
}

// Partition cuts a shape. It sends nothing.
func (m *Mesh) Partition(whole tensor.Shape, spec Spec) (_ Partition, err error) {
	defer named("dist.Partition", &err)
	if err := m.check(used(spec)); err != nil {
		return Partition{}, err
	}
	if len(spec) > len(whole) || len(whole) == 0 {
		return Partition{}, fmt.Errorf("the shape %v has too few axes for the spec %q", []int(whole), spec)
	}
	p := Partition{m, slices.Clone(whole), make(Spec, len(whole)), make([]int, len(whole)), slices.Clone(whole)}
	copy(p.spec, spec)
	for i, axis := range p.spec {
		if ranks := max(m.Size(axis), 1); whole[i] < ranks {
			return Partition{}, fmt.Errorf("axis %d of the shape %v is too short to give each of %d ranks an element", i, []int(whole), ranks)
		}
		if axis != "" {
			p.start[i], p.shard[i] = share(whole[i], m.Size(axis), m.Index(axis))
		}
	}
	return p, nil
}

func used(spec Spec) []string {
	return slices.DeleteFunc(slices.Clone(spec), func(axis string) bool { return axis == "" })
}

// Shape is that of this rank's shard.
func (p Partition) Shape() tensor.Shape { return slices.Clone(p.shard) }

// Start is where this rank's shard begins in the whole tensor, along each axis.
func (p Partition) Start() []int { return slices.Clone(p.start) }

func (p Partition) String() string {
	return fmt.Sprintf("%v cut as %q over %v", p.whole, p.spec, p.mesh)
}

func (p Partition) check() error {
	if p.mesh == nil {
		return errors.New("the partition does not come from Mesh.Partition")
	}
	return p.mesh.world.usable()
}

// Shard returns a copy of this rank's part of a whole tensor. It sends nothing.
// If the copy is trained, the solvers of package nn know it for a shard.
func (p Partition) Shard(whole gorgonia.Value) (_ *tensor.Dense, err error) {
	defer named("dist.Shard", &err)
	src, err := p.read("the whole tensor", whole, p.whole)
	if err != nil {
		return nil, err
	}
	spec, strides, offset := value.Spec{Dtype: whole.Dtype(), Shape: p.Shape()}, kernel.PackedStrides(p.whole), 0
	for i, start := range p.start {
		offset += start * strides[i]
	}
	dst := spec.NewHost()
	shard := spec.Dense(dst)
	if axes := p.mesh.axes(p.spec); len(axes) > 0 {
		param.NoteShard(param.KeyOf(shard), axes)
	}
	return shard, cpu.Backend{}.Run("", kernel.StridedCopy{
		Shape: p.shard, SrcStrides: strides, DstStrides: kernel.PackedStrides(p.shard), Src: src.From(offset), Dst: dst,
	})
}

// Gather puts the shards together, in host memory on every rank.
func (p Partition) Gather(shard gorgonia.Value) (_ *tensor.Dense, err error) {
	const name = "dist.Gather"
	defer named(name, &err)
	part, err := p.read("the shard", shard, p.shard)
	if err != nil {
		return nil, err
	}
	if err := p.mesh.world.agree(fmt.Sprint(name, " of ", shard.Dtype(), " ", p)); err != nil {
		return nil, err
	}
	spec := value.Spec{Dtype: shard.Dtype(), Shape: p.Shape()}
	for i, axis := range p.spec {
		spec.Shape[i] = p.whole[i]
		if axis == "" && i > 0 { // the first is copied in any case
			continue
		}
		g, err := p.mesh.along(axis)
		if err != nil {
			return nil, err
		}
		whole := spec.NewHost()
		if err := (cpu.Backend{}).Run(name, split{g, kernel.Along(spec.Shape, i)}.gather(whole, part)); err != nil {
			return nil, err
		}
		part = whole
	}
	return spec.Dense(part), nil
}

func (p Partition) read(what string, v gorgonia.Value, shape []int) (b kernel.Buffer, err error) {
	if err := p.check(); err != nil {
		return b, err
	}
	if dense, ok := v.(*tensor.Dense); v == nil || ok && dense == nil {
		return b, fmt.Errorf("%s is nil", what)
	}
	if value.TypeOf(v.Dtype()) == 0 {
		return b, fmt.Errorf("%s has type %v, which is not supported", what, v.Dtype())
	}
	if b, err = (value.Spec{Dtype: v.Dtype(), Shape: shape}).Fetch(v); err != nil {
		err = fmt.Errorf("%s %w", what, err)
	}
	return b, err
}
