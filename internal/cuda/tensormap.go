package cuda

import (
	"cmp"
	"errors"
	"log/slog"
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
func (h *hopperArgs) describe(p segmentProduct) (err error) {
	switch p.form {
	case byRowMajor:
		err = errors.Join(h.b.stack(p.b, p.Weights, p.k, p.n), h.c.windows(p.c, p.Rows, p.n))
	case byColumnMajor:
		err = errors.Join(h.b.stack(p.b, p.Weights, p.n, p.k), h.c.windows(p.c, p.Rows, p.n))
	default:
		err = errors.Join(h.b.windows(p.b, p.Rows, p.n), h.c.stack(p.c, p.Weights, p.k, p.n))
	}
	return errors.Join(err, h.a.windows(p.a, p.Rows, p.k))
}

// stack describes count matrices of half elements.
func (m *tensorMap) stack(b kernel.Buffer, count, rows, columns int) error {
	return m.encode(b.Device, boxSide, []int{columns, rows, count}, 2*columns, 2*columns*rows)
}

// windows describes a matrix for inWindow in sm90.cu. Its origin lies before the matrix, and is never touched.
func (m *tensorMap) windows(b kernel.Buffer, rows, columns int) error {
	pitch := 2 * columns
	return m.encode(b.Device-uint64(sm90Tiling.rows*pitch), boxSide, []int{columns, sm90Tiling.rows, rows + 1}, pitch, pitch)
}

// heads describes an operand of attention, to be loaded boxRows rows at a time.
func (m *tensorMap) heads(t kernel.HeadTensor, boxRows uint32) error {
	return m.encode(t.Device, boxRows, []int{t.Dim, t.Length, t.Heads, t.Batches}, 2*t.Position, 2*t.Head, 2*t.Batch)
}

// encode takes up to four sizes, the innermost first, and the strides in bytes of all but that one.
func (m *tensorMap) encode(origin uint64, boxRows uint32, sizes []int, strides ...int) error {
	aligned := kernel.NewHost(kernel.Uint8, int(unsafe.Sizeof(*m)))
	box, steps := [4]uint32{boxSide, boxRows, 1, 1}, [4]uint32{1, 1, 1, 1}
	err := call(cuTensorMapEncode, uintptr(aligned.Host), mapUint16, uintptr(len(sizes)), uintptr(origin),
		uintptr(unsafe.Pointer(&sizes[0])), uintptr(unsafe.Pointer(&strides[0])), uintptr(unsafe.Pointer(&box)), uintptr(unsafe.Pointer(&steps)),
		0, mapSwizzle128, mapPromote256, 0)
	*m = *(*tensorMap)(aligned.Host)
	return err
}
