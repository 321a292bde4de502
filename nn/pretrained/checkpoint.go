package pretrained

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
	"github.com/fusegrad/fusegrad/internal/value"
)

// checkpoint is the tensors of some files, and knows which have been taken.
type checkpoint struct {
	files  []*tensorfile.Mapped
	left   map[string]*tensorfile.Mapped
	copies bool // whether tensors are read, and not mapped
}

func (c *checkpoint) open(folder string, names ...string) error {
	c.left = map[string]*tensorfile.Mapped{}
	for _, name := range names {
		file, err := tensorfile.Map(filepath.Join(folder, name))
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		c.files = append(c.files, file)
		for _, tensorName := range file.Names() {
			if c.has(tensorName) {
				return fmt.Errorf("%s: tensor %q is in an earlier shard too", name, tensorName)
			}
			c.left[tensorName] = file
		}
	}
	return nil
}

// close also unmaps the files if loading has failed.
func (c *checkpoint) close(failure error) {
	for _, file := range c.files {
		if failure != nil {
			file.Discard()
		} else {
			file.Close()
		}
	}
}

func (c *checkpoint) has(name string) bool { return c.left[name] != nil }

// find returns the first of some names that the files have, or else the first of all.
func (c *checkpoint) find(names []string) string {
	return names[max(slices.IndexFunc(names, c.has), 0)]
}

var floatDtypes = map[kernel.Type]tensor.Dtype{
	kernel.Float16: value.Float16, kernel.BFloat16: value.BFloat16, kernel.Float32: tensor.Float32, kernel.Float64: tensor.Float64,
}

// typeOf checks a tensor, and returns the type to take it in: want, or if that is 0, its own.
func (c *checkpoint) typeOf(name string, want kernel.Type, shape []int) (kernel.Type, error) {
	if !c.has(name) {
		return 0, fmt.Errorf("it has no tensor %q", name)
	}
	stored, _, err := c.left[name].Describe(name)
	if err != nil {
		return 0, fmt.Errorf("%w, and quantised weights are not supported", err)
	}
	if !stored.IsFloat() {
		stored = kernel.Float32 // for Check to refuse
	}
	return cmp.Or(want, stored), c.left[name].Check(name, cmp.Or(want, stored), shape)
}

func (c *checkpoint) take(name string, want kernel.Type, shape []int) (kernel.Buffer, error) {
	want, err := c.typeOf(name, want, shape)
	if err != nil {
		return kernel.Buffer{}, err
	}
	return c.read(name, want, shape)
}

func (c *checkpoint) read(name string, want kernel.Type, shape []int) (kernel.Buffer, error) {
	file := c.left[name]
	delete(c.left, name)
	if c.copies {
		return file.Tensor(name, want, shape)
	}
	return file.View(name, want, shape)
}

// piece is a tensor of a file that is a part of a parameter.
type piece struct {
	name  string
	shape []int
}

// takeJoined lays pieces of one shape end to end.
func (c *checkpoint) takeJoined(pieces []piece, want kernel.Type) (all kernel.Buffer, err error) {
	for _, p := range pieces {
		if want, err = c.typeOf(p.name, want, p.shape); err != nil {
			return all, err
		}
	}
	size := kernel.Product(pieces[0].shape)
	if all, err = kernel.AllocHost(want, len(pieces), size); err != nil {
		return all, err
	}
	for i, p := range pieces {
		if err := c.left[p.name].ReadInto(all.Slice(i*size, size), p.name); err != nil {
			return all, err
		}
		delete(c.left, p.name)
	}
	return all, nil
}

// finish returns the tensors of a wrapper's other models. Any other that is left is an error, unless it is a known buffer.
func (c *checkpoint) finish(f *family) (carried map[string]tensorfile.Tensor, err error) {
	carried = map[string]tensorfile.Tensor{}
	var unused []string
	for _, name := range slices.Sorted(maps.Keys(c.left)) {
		switch {
		case f.isBuffer(name):
		case f.isOfOtherModel(name):
			if carried[name], err = c.takeAsItIs(name); err != nil {
				return nil, err
			}
		default:
			unused = append(unused, name)
		}
	}
	if len(unused) > 0 {
		return nil, unusedTensors(unused)
	}
	return carried, nil
}

type unusedTensors []string

func (u unusedTensors) Error() string {
	if len(u) == 1 {
		return fmt.Sprintf("its settings give no use to tensor %q", u[0])
	}
	return fmt.Sprintf("its settings give no use to tensor %q, nor to %d more", u[0], len(u)-1)
}

func (c *checkpoint) takeAsItIs(name string) (t tensorfile.Tensor, err error) {
	stored, shape, err := c.left[name].Describe(name)
	if err == nil {
		t.Sizes = shape
		t.Buffer, err = c.read(name, stored, shape)
	}
	return t, err
}
