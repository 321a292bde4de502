package cpu

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func copyBuffer(c kernel.Copy) {
	if c.Src.Host == c.Dst.Host {
		return
	}
	parallel.Loop(c.Dst.Bytes(), 16*grain, copyBody{kernel.Elements[byte](c.Src), kernel.Elements[byte](c.Dst)})
}

type copyBody struct{ src, dst []byte }

func (c *copyBody) Run(lo, hi int) { copy(c.dst[lo:hi], c.src[lo:hi]) }

func stridedCopy(c kernel.StridedCopy) {
	switch c.Dst.Type.Size() {
	case 1:
		stridedCopyOf[uint8](c)
	case 2:
		stridedCopyOf[uint16](c)
	case 4:
		stridedCopyOf[uint32](c)
	default:
		stridedCopyOf[uint64](c)
	}
}

func stridedCopyOf[E kernel.Element](c kernel.StridedCopy) {
	last := len(c.Shape) - 1
	parallel.Loop(kernel.Product(c.Shape[:last]), grain/c.Shape[last], stridedCopyBody[E](c))
}

type stridedCopyBody[E kernel.Element] kernel.StridedCopy

// Run copies runs [lo, hi) along the last axis.
func (c *stridedCopyBody[E]) Run(lo, hi int) {
	src, dst := kernel.Elements[E](c.Src), kernel.Elements[E](c.Dst)
	last := len(c.Shape) - 1
	length, srcStep, dstStep := c.Shape[last], c.SrcStrides[last], c.DstStrides[last]
	var onStack [16]int
	from, to, index := 0, 0, slices.Grow(onStack[:0], last)[:last]
	for axis, rest := last-1, lo; axis >= 0; axis-- {
		index[axis], rest = rest%c.Shape[axis], rest/c.Shape[axis]
		from, to = from+index[axis]*c.SrcStrides[axis], to+index[axis]*c.DstStrides[axis]
	}
	for range hi - lo {
		switch {
		case srcStep == 1 && dstStep == 1:
			copy(dst[to:to+length], src[from:from+length])
		case srcStep == 0 && dstStep == 1:
			fill(dst[to:to+length], src[from])
		default:
			for i := range length {
				dst[to+i*dstStep] = src[from+i*srcStep]
			}
		}
		for axis := last - 1; axis >= 0; axis-- {
			from, to = from+c.SrcStrides[axis], to+c.DstStrides[axis]
			index[axis]++
			if index[axis] < c.Shape[axis] {
				break
			}
			from, to, index[axis] = from-c.Shape[axis]*c.SrcStrides[axis], to-c.Shape[axis]*c.DstStrides[axis], 0
		}
	}
}

// Upload implements kernel.Executor.
func (b Backend) Upload(dst, host kernel.Buffer) error { return b.Download(dst, host) }

// Download implements kernel.Executor.
func (Backend) Download(host, src kernel.Buffer) error {
	copyBuffer(kernel.Copy{Src: src, Dst: host})
	return nil
}
