package tensorfile

import (
	"errors"
	"os"
	"unsafe"

	"github.com/edsrzf/mmap-go"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Mapped is an open file whose tensors can be used where they lie. The mapping is private: a write copies its page, and never reaches the file.
type Mapped struct {
	*File
	file   *os.File
	memory mmap.MMap // made when it is first needed
}

// Map opens the file at path.
func Map(path string) (*Mapped, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	f, err := open(file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Mapped{File: f, file: file}, nil
}

// View is [File.Tensor], but copies a tensor only if it has another type or is not aligned, as in files from before headers were padded.
func (m *Mapped) View(name string, want kernel.Type, shape []int) (b kernel.Buffer, err error) {
	if err := m.Check(name, want, shape); err != nil {
		return b, err
	}
	e := m.tensors[name]
	start := m.dataStart + int64(e.Offsets[0])
	if stored, _ := typeNamed(e.Dtype); stored != want || start%int64(want.Size()) != 0 || e.Offsets[0] == e.Offsets[1] {
		return m.Tensor(name, want, shape)
	}
	if m.memory == nil {
		if m.memory, err = mmap.Map(m.file, mmap.COPY, 0); err != nil {
			return m.Tensor(name, want, shape) // some file systems cannot be mapped
		}
	}
	return kernel.Buffer{Type: want, Len: kernel.Product(shape), Host: unsafe.Pointer(&m.memory[start])}, nil
}

// Close closes the file. Views stay valid as long as the process runs, since nothing can tell when the last tensor over one is gone.
func (m *Mapped) Close() { _ = m.file.Close() } // it is only read

// Discard is Close for a caller that has let no view out.
func (m *Mapped) Discard() {
	if m.memory != nil {
		_ = m.memory.Unmap() // it fails only for memory that is not mapped
	}
	m.Close()
}
