// Package tensorfile reads and writes safetensors files as kernel buffers.
package tensorfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"slices"

	"github.com/nlpodyssey/safetensors"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

var dtypes = map[kernel.Type]safetensors.DType{
	kernel.Float32: safetensors.F32, kernel.Float64: safetensors.F64, kernel.Float16: safetensors.F16,
	kernel.BFloat16: safetensors.BF16, kernel.Int64: safetensors.I64,
}

// Tensor is a host buffer with its shape.
type Tensor struct {
	Buffer kernel.Buffer
	Sizes  []int
}

// view is a Tensor as the library wants it.
type view struct{ Tensor }

func (v view) DType() safetensors.DType { return dtypes[v.Buffer.Type] }
func (v view) Data() []byte             { return kernel.Elements[byte](v.Buffer) }
func (v view) DataLen() uint64          { return uint64(v.Buffer.Bytes()) }
func (v view) Shape() []uint64          { return unsigned(v.Sizes) }

func unsigned(sizes []int) []uint64 {
	shape := make([]uint64, len(sizes))
	for i, size := range sizes {
		shape[i] = uint64(size)
	}
	return shape
}

// Write replaces the file at path in one step.
func Write(path string, tensors map[string]Tensor, metadata map[string]string) error {
	return replace(path, func(file io.Writer) error { return Encode(file, tensors, metadata) })
}

// Encode writes the bytes of a file.
func Encode(w io.Writer, tensors map[string]Tensor, metadata map[string]string) error {
	views := map[string]view{}
	for name, t := range tensors {
		views[name] = view{t}
	}
	buffered := bufio.NewWriter(w)
	return errors.Join(safetensors.SerializeToWriter(views, metadata, buffered), buffered.Flush())
}

// File has passed the format's checks. Its tensors are read as they are asked for.
type File struct {
	header
	data io.ReaderAt
}

// ReadMetadata reads the header alone.
func ReadMetadata(path string) (map[string]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // it is only read
	h, err := readHeader(file)
	return h.Metadata, err
}

// Read opens the file at path for as long as use runs.
func Read(path string, use func(*File) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it is only read
	f, err := open(file)
	if err != nil {
		return err
	}
	return use(f)
}

func open(file *os.File) (*File, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if info.Mode().IsRegular() {
		return newFile(file, info.Size())
	}
	// A pipe cannot be read out of order. Its header comes first, so that a stream of another kind is refused at once.
	var data bytes.Buffer
	if _, err := readHeader(io.TeeReader(file, &data)); err != nil {
		return nil, err
	}
	if _, err := data.ReadFrom(file); err != nil {
		return nil, err
	}
	return Parse(data.Bytes())
}

// Parse checks the bytes of a file, and keeps them.
func Parse(data []byte) (*File, error) { return newFile(bytes.NewReader(data), int64(len(data))) }

func newFile(data io.ReaderAt, size int64) (*File, error) {
	h, err := readHeader(io.NewSectionReader(data, 0, size))
	if err != nil {
		return nil, err
	}
	if err := h.checkData(size); err != nil {
		return nil, err
	}
	return &File{h, data}, nil
}

// Names lists the tensors, in order.
func (f *File) Names() []string { return slices.Sorted(maps.Keys(f.tensors)) }

// Describe gives a tensor's type and shape.
func (f *File) Describe(name string) (stored kernel.Type, shape []int, err error) {
	e, found := f.tensors[name]
	if !found {
		return 0, nil, fmt.Errorf("it has no tensor %q", name)
	}
	stored, known := typeNamed(e.Dtype)
	if !known {
		return 0, nil, fmt.Errorf("tensor %q has type %s; want F16, BF16, F32 or F64", name, e.Dtype)
	}
	for _, size := range e.Shape {
		shape = append(shape, int(min(size, math.MaxInt)))
	}
	return stored, shape, nil
}

// Check confirms that a tensor has some shape, and can be read as some type.
func (f *File) Check(name string, want kernel.Type, shape []int) error {
	e, found := f.tensors[name]
	if !found {
		return fmt.Errorf("it has no tensor %q", name)
	}
	if stored, known := typeNamed(e.Dtype); !known || stored.IsFloat() != want.IsFloat() {
		return fmt.Errorf("tensor %q has type %s, which cannot be read as %v", name, e.Dtype, dtypes[want])
	}
	if !slices.Equal(e.Shape, unsigned(shape)) {
		return fmt.Errorf("tensor %q has shape %v; want %v", name, e.Shape, shape)
	}
	return nil
}

// Tensor reads a tensor that must have some shape. Floating-point types are converted.
func (f *File) Tensor(name string, want kernel.Type, shape []int) (b kernel.Buffer, err error) {
	if err := f.Check(name, want, shape); err != nil {
		return b, err
	}
	if b, err = kernel.AllocHost(want, shape...); err != nil {
		return b, fmt.Errorf("tensor %q: %w", name, err)
	}
	return b, f.ReadInto(b, name)
}

// ReadInto fills dst with a tensor that has passed [File.Check] for it.
func (f *File) ReadInto(dst kernel.Buffer, name string) (err error) {
	e := f.tensors[name]
	stored, _ := typeNamed(e.Dtype)
	start := f.dataStart + int64(e.Offsets[0])
	if stored == dst.Type {
		_, err = f.data.ReadAt(kernel.Elements[byte](dst), start)
	} else {
		err = convert(dst, io.NewSectionReader(f.data, start, int64(dst.Len*stored.Size())), stored)
	}
	if err != nil {
		return fmt.Errorf("tensor %q: %w", name, err)
	}
	return nil
}

func typeNamed(name string) (kernel.Type, bool) {
	for t, dtype := range dtypes {
		if dtype.String() == name {
			return t, true
		}
	}
	return 0, false
}

// convert rounds elements of another type into dst, but no finite number to an infinity.
// It works by pieces, so that the tensor is never held twice.
func convert(dst kernel.Buffer, data io.Reader, stored kernel.Type) error {
	staging := kernel.NewHost(stored, min(dst.Len, 1<<18))
	for first := 0; first < dst.Len; first += staging.Len {
		n := min(staging.Len, dst.Len-first)
		from, to := staging.Slice(0, n), dst.Slice(first, n)
		if _, err := io.ReadFull(data, kernel.Elements[byte](from)); err != nil {
			return err
		}
		if err := (cpu.Backend{}).Run("", kernel.Cast{Src: from, Dst: to}); err != nil {
			return err
		}
		if i := firstOverflow(from, to); i >= 0 {
			return fmt.Errorf("element %d is %v, which is too large for %v", first+i, from.Float(i), to.Type)
		}
	}
	return nil
}

func firstOverflow(from, to kernel.Buffer) int {
	if to.Type.Size() > from.Type.Size() {
		return -1
	}
	for i := range to.Len {
		if math.IsInf(to.Float(i), 0) && !math.IsInf(from.Float(i), 0) {
			return i
		}
	}
	return -1
}
