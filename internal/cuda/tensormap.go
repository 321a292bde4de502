package cuda

import (
	"cmp"
	"errors"
	"log/slog"
	"math/bits"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

const boxSide = 64

// Constants of cuda.h.
const (
	mapUint16     = 1
	mapSwizzle128 = 3
	mapPromote256 = 3
)

// refusesTMA takes the result of encoding some maps. If the driver refused one, the
// caller turns to kernels that need none, and the user is told once why they are slower.
func (d *Device) refusesTMA(err error) bool {
	err = cmp.Or(err, d.pretendedRefusal)
	if err != nil {
		d.warnOfTMA.Do(func() {
			slog.Warn("fusegrad: the driver refused a TMA descriptor, so slower kernels are used", slog.Any("reason", err))
		})
	}
	return err != nil
}

// describe encodes the maps of a product.
func (h *hopperArgs) describe(p segmentProduct) error {
	return errors.Join(h.a.left(p), h.b.right(p), h.c.result(p))
}

func (m *tensorMap) left(p segmentProduct) error { return m.windows(p.a, p.Rows, p.k, p.k, boxSide) }

func (m *tensorMap) right(p segmentProduct) error {
	switch p.form {
	case byRowMajor:
		return m.stack(p.b, p.Weights, p.k, p.n, boxSide)
	case byColumnMajor:
		return m.stack(p.b, p.Weights, p.n, p.k, boxSide)
	default:
		return m.windows(p.b, p.Rows, p.n, p.n, boxSide)
	}
}

func (m *tensorMap) result(p segmentProduct) error {
	if p.form == weightGrad {
		return m.stack(p.c, p.Weights, p.k, p.n, sliceRows)
	}
	return m.windows(p.c, p.Rows, p.n, p.n, sliceRows)
}

// stack describes count matrices of half elements.
func (m *tensorMap) stack(b kernel.Buffer, count, rows, columns int, boxRows uint32) error {
	return m.encode(b.Device, boxRows, []int{columns, rows, count}, 2*columns, 2*columns*rows)
}

// windows describes a matrix for inWindow in sm90.cuh. Its origin lies before the matrix, and is never touched.
func (m *tensorMap) windows(b kernel.Buffer, rows, columns, stride int, boxRows uint32) error {
	pitch := 2 * stride
	return m.encode(b.Device-uint64(sm90Tiling.rows*pitch), boxRows, []int{columns, sm90Tiling.rows, rows + 1}, pitch, pitch)
}

// heads describes an operand of attention, to be loaded boxRows rows at a time.
func (m *tensorMap) heads(t kernel.HeadTensor, boxRows uint32) error {
	return m.encode(t.Device, boxRows, []int{t.Dim, t.Length, t.Heads, t.Batches}, 2*t.Position, 2*t.Head, 2*t.Batch)
}

// encode takes up to four sizes, the innermost first, and the strides in bytes of all but that one.
func (m *tensorMap) encode(origin uint64, boxRows uint32, sizes []int, strides ...int) error {
	return m.encodeBoxes(origin, boxSide, boxRows, sizes, strides...)
}

// encodeBoxes is encode for boxes of 16, 32 or 64 columns, which are swizzled over that width.
func (m *tensorMap) encodeBoxes(origin uint64, boxColumns, boxRows uint32, sizes []int, strides ...int) error {
	swizzle := uintptr(mapSwizzle128 - bits.TrailingZeros32(boxSide/boxColumns))
	aligned := kernel.NewHost(kernel.Uint8, int(unsafe.Sizeof(*m)))
	box, steps := [4]uint32{boxColumns, boxRows, 1, 1}, [4]uint32{1, 1, 1, 1}
	err := call(cuTensorMapEncode, uintptr(aligned.Host), mapUint16, uintptr(len(sizes)), uintptr(origin),
		uintptr(unsafe.Pointer(&sizes[0])), uintptr(unsafe.Pointer(&strides[0])), uintptr(unsafe.Pointer(&box)), uintptr(unsafe.Pointer(&steps)),
		0, swizzle, mapPromote256, 0)
	*m = *(*tensorMap)(aligned.Host)
	return err
}
