package cuda

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (d *Device) copy(c kernel.Copy) error {
	if c.Src.Device == c.Dst.Device {
		return nil
	}
	// In a replayed graph the driver's own copy is a fifth slower than a kernel.
	const large = 1 << 20
	if c.Dst.Type.IsFloat() && c.Src.Type == c.Dst.Type && c.Dst.Bytes() >= large {
		return d.runMap(kernel.Map{Formula: kernel.Identity, Layouts: []kernel.Layout{{}}, In: []kernel.Buffer{c.Src}, Out: []kernel.Buffer{c.Dst}})
	}
	return call(cuMemcpyDtoDAsync, uintptr(c.Dst.Device), uintptr(c.Src.Device), uintptr(c.Dst.Bytes()), d.stream)
}

func (d *Device) stridedCopy(c kernel.StridedCopy) error {
	a := stridedArgs{n: 1, elementBytes: int64(c.Dst.Type.Size()), src: c.Src.Device, dst: c.Dst.Device}
	for axis, n := range c.Shape {
		size, from, to, last := int64(n), int64(c.SrcStrides[axis]), int64(c.DstStrides[axis]), a.axes-1
		a.n *= size
		switch {
		case size == 1:
		case last >= 0 && a.srcStrides[last] == size*from && a.dstStrides[last] == size*to:
			a.shape[last], a.srcStrides[last], a.dstStrides[last] = a.shape[last]*size, from, to
		case a.axes == maxAxes:
			return fmt.Errorf("a copy of shape %v has more than %d separate axes", c.Shape, maxAxes)
		default:
			a.shape[a.axes], a.srcStrides[a.axes], a.dstStrides[a.axes] = size, from, to
			a.axes++
		}
	}
	a.widen()
	for axis := int64(1); axis < a.axes; axis++ {
		multiplier, shift := reciprocalOf(int(a.shape[axis]), true)
		a.multipliers[axis], a.shifts[axis] = int64(multiplier), int64(shift)
	}
	return launch(d, kernelOf("layout", "stridedCopy", kernel.Float32), oneEach(kernel.CeilDiv(int(a.n), copiesPerThread)), a)
}

// widen moves whole vectors where every run of the last axis is made of them.
func (a *stridedArgs) widen() {
	last, width := a.axes-1, vectorBytes/a.elementBytes
	if last < 0 || a.srcStrides[last] != 1 || a.dstStrides[last] != 1 || (a.src|a.dst)%vectorBytes != 0 {
		return
	}
	all := a.shape[last]
	for axis := range last {
		all |= a.srcStrides[axis] | a.dstStrides[axis]
	}
	if all%width != 0 {
		return
	}
	for axis := range last {
		a.srcStrides[axis] /= width
		a.dstStrides[axis] /= width
	}
	a.shape[last] /= width
	a.n, a.elementBytes = a.n/width, vectorBytes
	if a.shape[last] == 1 {
		a.axes--
	}
}

func newGatherArgs(width int, ids, table, rows kernel.Buffer) gatherArgs {
	return gatherArgs{
		count: int64(ids.Len), choices: int64(table.Len / width), width: int64(width),
		ids: indicesOf(ids), table: table.Device, rows: rows.Device,
	}
}

func (d *Device) gather(op string, c kernel.Gather) error {
	a := newGatherArgs(c.Width, c.IDs, c.Table, c.Y)
	if !c.Valid {
		a.fault, a.call = d.faults.expectIndex(op, "id", int(a.choices))
		if err := launch(d, kernelOf("layout", "checkIDs", c.Y.Type), oneBlock, a); err != nil {
			return err
		}
	}
	return launch(d, kernelOf("layout", "gather", c.Y.Type), oneEach(c.IDs.Len*warp), a)
}

func (d *Device) scatter(c kernel.Scatter) error {
	return launch(d, kernelOf("layout", "scatter", c.Y.Type), oneEach(c.IDs.Len*warp), newGatherArgs(c.Width, c.IDs, c.Table, c.Y))
}

func (d *Device) gatherGrad(c kernel.GatherGrad) error {
	sums := c.DTable
	if sums.Type.IsHalf() { // so that each sum is rounded once
		work, err := d.workspace(sums.Len * kernel.Float32.Size())
		if err != nil {
			return err
		}
		sums = work.As(kernel.Float32)
	}
	if !c.Accumulate {
		if err := d.mapElements("fill", mapArgs{}, sums); err != nil {
			return err
		}
	}
	// Every warp reads all the ids, so there are only enough of them to keep the card busy.
	const blocksPerMultiprocessor = 2
	g := grid{blocks: kernel.CeilDiv(c.Width, gatherGradColumns), threads: defaultThreads}
	g.blocksY = ceilPow2(kernel.CeilDiv(d.multiprocessors*blocksPerMultiprocessor, g.blocks))
	err := launch(d, kernelOf("layout", "gatherGrad", c.DY.Type), g, newGatherArgs(c.Width, c.IDs, sums, c.DY))
	if err != nil || sums == c.DTable {
		return err
	}
	return d.cast(kernel.Cast{Src: sums, Dst: c.DTable})
}
