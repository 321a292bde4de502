package kernel

import (
	"math"
	"unsafe"

	"github.com/x448/float16"

	"github.com/fusegrad/fusegrad/internal/bfloat"
)

// Type is the element type of a Buffer.
type Type uint8

// The element types. The zero Type marks an absent buffer.
const (
	Float32 Type = iota + 1
	Float64
	Float16
	BFloat16
	Int32
	Int64
	Uint8
)

var typeInfo = [...]struct {
	name string
	size int
}{
	Float32:  {"float32", 4},
	Float64:  {"float64", 8},
	Float16:  {"float16", 2},
	BFloat16: {"bfloat16", 2},
	Int32:    {"int32", 4},
	Int64:    {"int64", 8},
	Uint8:    {"uint8", 1},
}

// Size is the size of an element in bytes.
func (t Type) Size() int { return typeInfo[t].size }

func (t Type) String() string { return typeInfo[t].name }

// IsFloat reports whether t is a floating-point type.
func (t Type) IsFloat() bool { return t == Float32 || t == Float64 || t.IsHalf() }

// IsHalf reports whether t is a floating-point type of two bytes.
func (t Type) IsHalf() bool { return t == Float16 || t == BFloat16 }

// Compute is the type that elements of type t are computed in, and that their statistics have.
func (t Type) Compute() Type {
	if t.IsHalf() {
		return Float32
	}
	return t
}

// IsIndex reports whether t can hold labels and ids.
func (t Type) IsIndex() bool { return t == Int32 || t == Int64 }

// Buffer is a packed run of elements, in host memory or on a device.
type Buffer struct {
	Type   Type
	Len    int
	Host   unsafe.Pointer
	Device uint64
}

// Alignment is that of every buffer the library allocates on the host: a cache line.
const Alignment = 64

// NewHost allocates a zeroed host buffer. If that cannot fit it panics, which ops and
// machines turn into an error; elsewhere use AllocHost.
func NewHost(t Type, n int) Buffer {
	if n > smallAllocation/8 {
		if err := FitsHost(t, n); err != nil {
			panic(err)
		}
	}
	return allocate(t, n)
}

func allocate(t Type, n int) Buffer {
	raw := make([]byte, n*t.Size()+Alignment)
	skip := int(-uintptr(unsafe.Pointer(&raw[0])) % Alignment)
	adviseHugePages(raw)
	return Buffer{Type: t, Len: n, Host: unsafe.Pointer(&raw[skip])}
}

// Present reports whether b is a buffer at all: optional operands are zero.
func (b Buffer) Present() bool { return b.Type != 0 }

// Bytes is the size of b in bytes.
func (b Buffer) Bytes() int { return b.Len * b.Type.Size() }

// Slice returns the n elements of b that begin at start.
func (b Buffer) Slice(start, n int) Buffer {
	if start < 0 || n <= 0 || start+n > b.Len {
		panic("kernel: slice outside its buffer")
	}
	offset := start * b.Type.Size()
	b.Len = n
	if b.Host != nil {
		b.Host = unsafe.Add(b.Host, offset)
	} else {
		b.Device += uint64(offset)
	}
	return b
}

// From returns the elements of b from start on. An absent buffer stays absent.
func (b Buffer) From(start int) Buffer {
	if !b.Present() {
		return b
	}
	return b.Slice(start, b.Len-start)
}

// As views the bytes of b as elements of type t.
func (b Buffer) As(t Type) Buffer {
	b.Len, b.Type = b.Bytes()/t.Size(), t
	return b
}

// Overlaps reports whether two host buffers share any byte.
func (b Buffer) Overlaps(c Buffer) bool {
	p, q := uintptr(b.Host), uintptr(c.Host)
	return p < q+uintptr(c.Bytes()) && q < p+uintptr(b.Bytes())
}

// Element is a Go type that a buffer's memory can be viewed as.
type Element interface {
	~float32 | ~float64 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

// Elements views a host buffer as a slice. An absent buffer gives nil.
func Elements[T Element](b Buffer) []T {
	return unsafe.Slice((*T)(b.Host), b.Bytes()/int(unsafe.Sizeof(T(0))))
}

// Index returns element i of a host buffer of an index type.
func (b Buffer) Index(i int) int64 {
	if b.Type == Int32 {
		return int64(Elements[int32](b)[i])
	}
	return Elements[int64](b)[i]
}

// Float returns element i of a host buffer of a floating-point type.
func (b Buffer) Float(i int) float64 {
	switch b.Type {
	case Float32:
		return float64(Elements[float32](b)[i])
	case Float16:
		return float64(Elements[float16.Float16](b)[i].Float32())
	case BFloat16:
		return float64(Elements[bfloat.BFloat16](b)[i].Float32())
	default:
		return Elements[float64](b)[i]
	}
}

// SetFloat rounds v into element i of a host buffer of a floating-point type.
func (b Buffer) SetFloat(i int, v float64) {
	switch b.Type {
	case Float32:
		Elements[float32](b)[i] = float32(v)
	case Float16:
		Elements[float16.Float16](b)[i] = float16.Fromfloat32(RoundToOdd(v))
	case BFloat16:
		Elements[bfloat.BFloat16](b)[i] = bfloat.From(RoundToOdd(v))
	default:
		Elements[float64](b)[i] = v
	}
}

// RoundToOdd returns a float32 that rounds to a half type as v itself does. The
// nearest float32 will not do, since it may be a tie where v is none.
func RoundToOdd(v float64) float32 {
	nearest := float32(v)
	if float64(nearest) == v || v != v {
		return nearest
	}
	bits := math.Float32bits(nearest)
	if math.Abs(float64(nearest)) > math.Abs(v) {
		bits--
	}
	return math.Float32frombits(bits | 1)
}
