// Package tensorfile reads and writes safetensors files as kernel buffers.
package tensorfile

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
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

// File is a whole file that has passed the format's checks.
type File struct {
	Metadata map[string]string
	tensors  map[string]*safetensors.TensorInfo
	data     []byte
}

// Read reads the file at path. It looks at the header's size first, so that a large file of another kind is refused at once.
func Read(path string) (*File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // it is only read
	start := make([]byte, prefix+1)
	n, err := io.ReadFull(file, start)
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, err
	}
	if _, err := headerSize(start[:n]); err != nil {
		return nil, err
	}
	data := bytes.NewBuffer(start)
	if info, err := file.Stat(); err == nil {
		data.Grow(int(info.Size()) + bytes.MinRead)
	}
	if _, err := data.ReadFrom(file); err != nil {
		return nil, err
	}
	return Parse(data.Bytes())
}

const (
	prefix        = 8 // bytes, which hold the header's size
	largestHeader = 100_000_000
)

func headerSize(data []byte) (int, error) {
	if len(data) <= prefix {
		return 0, fmt.Errorf("it is cut short: it has %d bytes", len(data))
	}
	size := binary.LittleEndian.Uint64(data)
	if size > largestHeader {
		return 0, fmt.Errorf("it is not in the safetensors format: its header claims %d bytes", size)
	}
	return int(size), nil
}

// Parse checks the bytes of a file, and keeps them.
func Parse(data []byte) (*File, error) {
	size, err := headerSize(data)
	if err != nil {
		return nil, err
	}
	if prefix+size > len(data) {
		return nil, fmt.Errorf("it is cut short, within its header of %d bytes", size)
	}
	var header safetensors.Metadata
	if err := header.UnmarshalJSON(data[prefix : prefix+size]); err != nil {
		return nil, fmt.Errorf("its header is damaged: %w", err)
	}
	f := &File{header.Metadata(), header.Tensors(), data[prefix+size:]}
	// The library's own check would not say which tensor.
	for _, name := range slices.Sorted(maps.Keys(f.tensors)) {
		if end := f.tensors[name].DataOffsets[1]; end > uint64(len(f.data)) {
			return nil, fmt.Errorf("it is cut short: tensor %q ends at byte %d of the data, which has %d", name, end, len(f.data))
		}
	}
	if _, _, err := safetensors.ReadMetadata(data); err != nil {
		return nil, fmt.Errorf("it is damaged: %w", err)
	}
	return f, nil
}

// Tensor returns a copy of a tensor that must have some shape. Floating-point types are converted.
func (f *File) Tensor(name string, want kernel.Type, shape []int) (b kernel.Buffer, err error) {
	info := f.tensors[name]
	if info == nil {
		return b, fmt.Errorf("it has no tensor %q", name)
	}
	if !slices.Equal(info.Shape, unsigned(shape)) {
		return b, fmt.Errorf("tensor %q has shape %v; want %v", name, info.Shape, shape)
	}
	for stored, dtype := range dtypes {
		if dtype != info.DType || stored.IsFloat() != want.IsFloat() {
			continue
		}
		b = kernel.NewHost(stored, kernel.Product(shape))
		if copy(kernel.Elements[byte](b), f.data[info.DataOffsets[0]:info.DataOffsets[1]]); stored == want {
			return b, nil
		}
		converted := kernel.NewHost(want, b.Len)
		return converted, cpu.Backend{}.Run("", kernel.Cast{Src: b, Dst: converted})
	}
	return b, fmt.Errorf("tensor %q has type %v; want %v", name, info.DType, dtypes[want])
}
