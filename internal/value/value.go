// Package value converts between Gorgonia's values and kernel buffers.
package value

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"unsafe"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Spec is the type and shape of a value. A scalar has an empty shape.
type Spec struct {
	Dtype tensor.Dtype
	Shape tensor.Shape
}

// SpecOf is the spec of n's values.
func SpecOf(n *gorgonia.Node) Spec { return Spec{n.Dtype(), n.Shape()} }

// Type is the buffer type of the elements.
func (s Spec) Type() kernel.Type { return TypeOf(s.Dtype) }

// Len is the number of elements.
func (s Spec) Len() int { return kernel.Product(s.Shape) }

// NewHost allocates a buffer for one value.
func (s Spec) NewHost() kernel.Buffer { return kernel.NewHost(s.Type(), s.Len()) }

// AllocHost is NewHost for a shape that may overflow, or be too large for memory.
func (s Spec) AllocHost() (kernel.Buffer, error) { return kernel.AllocHost(s.Type(), s.Shape...) }

// SameLayout reports whether two shapes differ only in axes of size 1.
func SameLayout(a, b []int) bool {
	isOne := func(d int) bool { return d == 1 }
	return slices.Equal(a, b) ||
		slices.Equal(slices.DeleteFunc(slices.Clone(a), isOne), slices.DeleteFunc(slices.Clone(b), isOne))
}

// Wrap makes a value of host buffer b: a copy for a scalar, and otherwise a
// tensor over the same memory. The header is always new, because Gorgonia
// recycles the headers that it is given.
func (s Spec) Wrap(b kernel.Buffer) gorgonia.Value {
	if len(s.Shape) == 0 {
		if v := scalar(s.Dtype, b.Host); v != nil {
			return v
		}
	}
	return s.Dense(b)
}

// Dense is a tensor over host buffer b, even for a scalar.
func (s Spec) Dense(b kernel.Buffer) *tensor.Dense {
	backing := reflect.SliceAt(s.Dtype.Type, b.Host, b.Len).Interface()
	return tensor.New(tensor.WithShape(s.Shape...), tensor.WithBacking(backing))
}

func scalar(dt tensor.Dtype, p unsafe.Pointer) gorgonia.Value {
	switch dt {
	case tensor.Float32:
		return gorgonia.NewF32(*(*float32)(p))
	case tensor.Float64:
		return gorgonia.NewF64(*(*float64)(p))
	case tensor.Int:
		return gorgonia.NewI(*(*int)(p))
	case tensor.Int32:
		return gorgonia.NewI32(*(*int32)(p))
	case tensor.Int64:
		return gorgonia.NewI64(*(*int64)(p))
	case tensor.Uint8:
		return gorgonia.NewU8(*(*uint8)(p))
	case tensor.Bool:
		return gorgonia.NewB(*(*bool)(p))
	default:
		return nil
	}
}

// Storage is all the host memory behind v, gaps included. It is absent if v has none.
func Storage(v gorgonia.Value) kernel.Buffer {
	switch v := v.(type) {
	case *tensor.Dense:
		if v != nil && v.IsNativelyAccessible() {
			return kernel.Buffer{Type: kernel.Uint8, Len: len(v.Raw), Host: unsafe.Pointer(unsafe.SliceData(v.Raw))}
		}
	case gorgonia.Scalar:
		return kernel.Buffer{Type: kernel.Uint8, Len: int(v.MemSize()), Host: reflect.ValueOf(v).UnsafePointer()}
	}
	return kernel.Buffer{}
}

// Address is where the host memory of v begins, or nil.
func Address(v gorgonia.Value) unsafe.Pointer { return Storage(v).Host }

// layout checks v against s. It returns v's storage, and the copy that packs it
// if v is not packed already. Errors are predicates, to follow the value's name.
func (s Spec) layout(v gorgonia.Value) (storage kernel.Buffer, packing *kernel.StridedCopy, err error) {
	if v == nil {
		return storage, nil, errors.New("is missing; bind one with gorgonia.Let")
	}
	if _, onDevice := v.(*Resident); onDevice {
		return storage, nil, errors.New("is on a device; close that device's machine first")
	}
	storage = Storage(v)
	if !storage.Present() {
		return storage, nil, fmt.Errorf("is a %T, not a dense tensor in host memory", v)
	}
	if err := s.matches(v); err != nil {
		return storage, nil, err
	}
	storage = storage.As(s.Type())
	reach := s.Len()
	if t, ok := v.(*tensor.Dense); ok && reach > 1 {
		if t.IsMasked() {
			return storage, nil, errors.New("is a masked tensor, which is not supported")
		}
		if !isRowMajor(t.Shape(), t.Strides()) {
			packing, reach = strided(t.Shape(), t.Strides())
		}
	}
	if reach > storage.Len {
		return storage, nil, fmt.Errorf("spans %d elements of a storage of %d", reach, storage.Len)
	}
	return storage.Slice(0, reach), packing, nil
}

// isRowMajor spares the usual tensor the allocations of strided.
func isRowMajor(shape, strides []int) bool {
	if len(shape) != len(strides) {
		return false
	}
	for axis, want := len(shape)-1, 1; axis >= 0; axis-- {
		if strides[axis] != want {
			return false
		}
		want *= shape[axis]
	}
	return true
}

// strided returns the copy that packs a layout, or nil if it is packed, and the
// number of elements that the layout spans.
func strided(shape, strides []int) (c *kernel.StridedCopy, reach int) {
	c, reach = new(kernel.StridedCopy), 1
	for axis, d := range shape {
		if d > 1 {
			stride := strides[min(axis, len(strides)-1)] // a vector may have one stride for two axes
			c.Shape, c.SrcStrides = append(c.Shape, d), append(c.SrcStrides, stride)
			reach += (d - 1) * stride
		}
	}
	c.DstStrides = kernel.PackedStrides(c.Shape)
	if slices.Equal(c.SrcStrides, c.DstStrides) {
		return nil, reach
	}
	return c, reach
}

// Read returns the elements of v, packed. They are v's own memory unless it is
// a view with gaps or a lazy transpose; that is copied into *spare, which is
// allocated if absent.
func (s Spec) Read(v gorgonia.Value, spare *kernel.Buffer) (kernel.Buffer, error) {
	storage, packing, err := s.layout(v)
	if err != nil || packing == nil {
		return storage, err
	}
	if !spare.Present() {
		if *spare, err = s.AllocHost(); err != nil {
			return *spare, fmt.Errorf("cannot be packed: %w", err)
		}
	}
	packing.Src, packing.Dst = storage, *spare
	return *spare, cpu.Backend{}.Run("", *packing)
}

// Fetch is Read for a value that may be on a device.
func (s Spec) Fetch(v gorgonia.Value) (_ kernel.Buffer, err error) {
	if r, onDevice := v.(*Resident); onDevice {
		if v, err = r.Fetch(); err != nil {
			return kernel.Buffer{}, fmt.Errorf("is gone: %w", err)
		}
	}
	return s.Read(v, new(kernel.Buffer))
}

// Update lets change alter the packed elements of v, whatever v's layout.
func (s Spec) Update(v gorgonia.Value, change func(kernel.Buffer) error) error {
	packed, err := s.Read(v, new(kernel.Buffer))
	if err == nil {
		err = change(packed)
	}
	if err != nil {
		return err
	}
	storage, c, err := s.layout(v)
	if c == nil {
		return err
	}
	return cpu.Backend{}.Run("", kernel.StridedCopy{
		Shape: c.Shape, SrcStrides: c.DstStrides, DstStrides: c.SrcStrides, Src: packed, Dst: storage,
	})
}

// AddTo adds the host buffer b to total.
func AddTo(s Spec, total gorgonia.Value, b kernel.Buffer) error {
	return s.Update(total, func(sum kernel.Buffer) error {
		return cpu.Backend{}.Run("", addition(sum, sum, b))
	})
}

// IsPacked reports whether v is a host value that fits s and that Read need not copy.
func (s Spec) IsPacked(v gorgonia.Value) bool {
	_, packing, err := s.layout(v)
	return err == nil && packing == nil
}

// Packed is Read for a value that IsPacked.
func (s Spec) Packed(v gorgonia.Value) kernel.Buffer {
	return Storage(v).As(s.Type()).Slice(0, s.Len())
}

func (s Spec) matches(v gorgonia.Value) error {
	if v.Dtype() != s.Dtype || !SameLayout(v.Shape(), s.Shape) {
		return fmt.Errorf("is %v %v; want %v %v", v.Dtype(), []int(v.Shape()), s.Dtype, []int(s.Shape))
	}
	return nil
}

// Check reports what is wrong with v as a value of spec s, on the host or a device.
func (s Spec) Check(v gorgonia.Value) error {
	r, onDevice := v.(*Resident)
	if !onDevice {
		_, _, err := s.layout(v)
		return err
	}
	if !r.Buffer.Present() {
		return fmt.Errorf("is gone: %w", ErrReleased)
	}
	return s.matches(v)
}
