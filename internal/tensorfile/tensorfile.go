// Package tensorfile reads and writes safetensors files as kernel buffers.
package tensorfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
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
	views := map[string]view{}
	for name, t := range tensors {
		views[name] = view{t}
	}
	return replace(path, func(file io.Writer) error {
		buffered := bufio.NewWriter(file)
		return errors.Join(safetensors.SerializeToWriter(views, metadata, buffered), buffered.Flush())
	})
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

// Tensor reads a tensor that must have some shape. Floating-point types are converted.
func (f *File) Tensor(name string, want kernel.Type, shape []int) (b kernel.Buffer, err error) {
	e, found := f.tensors[name]
	if !found {
		return b, fmt.Errorf("it has no tensor %q", name)
	}
	stored, known := typeNamed(e.Dtype)
	if !known || stored.IsFloat() != want.IsFloat() {
		return b, fmt.Errorf("tensor %q has type %s, which cannot be read as %v", name, e.Dtype, dtypes[want])
	}
	if !slices.Equal(e.Shape, unsigned(shape)) {
		return b, fmt.Errorf("tensor %q has shape %v; want %v", name, e.Shape, shape)
	}
	if b, err = kernel.AllocHost(stored, shape...); err == nil {
		_, err = f.data.ReadAt(kernel.Elements[byte](b), f.dataStart+int64(e.Offsets[0]))
	}
	if err == nil && stored != want {
		b, err = convert(b, want)
	}
	if err != nil {
		return b, fmt.Errorf("tensor %q: %w", name, err)
	}
	return b, nil
}

func typeNamed(name string) (kernel.Type, bool) {
	for t, dtype := range dtypes {
		if dtype.String() == name {
			return t, true
		}
	}
	return 0, false
}

// convert rounds src to another type, but no finite number to an infinity.
func convert(src kernel.Buffer, to kernel.Type) (kernel.Buffer, error) {
	dst, err := kernel.AllocHost(to, src.Len)
	if err == nil {
		err = cpu.Backend{}.Run("", kernel.Cast{Src: src, Dst: dst})
	}
	if err != nil || to.Size() > src.Type.Size() {
		return dst, err
	}
	for i := range dst.Len {
		if math.IsInf(dst.Float(i), 0) && !math.IsInf(src.Float(i), 0) {
			return dst, fmt.Errorf("element %d is %v, which is too large for %v", i, src.Float(i), to)
		}
	}
	return dst, nil
}
