package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// rectangle is rows × cols elements of a buffer, from start, and of a slice of T.
type rectangle struct {
	start, rows, cols  int
	stride, wideStride int
}

func span(start, n int) rectangle { return rectangle{start: start, rows: 1, cols: n} }

// converter moves elements between buffers of any type and slices of T.
type converter[T simd.Float] struct {
	codecs *simd.Codecs
	*scratch[T]
}

func typeOf[T simd.Float]() kernel.Type {
	if sizeOf[T]() == 4 {
		return kernel.Float32
	}
	return kernel.Float64
}

func bufferOf[T simd.Float](s []T) kernel.Buffer {
	return kernel.Buffer{Type: typeOf[T](), Len: len(s), Host: unsafe.Pointer(unsafe.SliceData(s))}
}

func (c converter[T]) widen(dst []T, src kernel.Buffer, r rectangle) {
	c.setUp(dst, src, r).Load(&c.conversion)
}

func (c converter[T]) narrow(dst kernel.Buffer, src []T, r rectangle) {
	c.setUp(src, dst, r).Store(&c.conversion)
}

// setUp fills in a conversion, checks its bounds, and returns its codec.
// If T is float64, so must the buffer be.
func (c converter[T]) setUp(wide []T, stored kernel.Buffer, r rectangle) simd.Codec {
	if r.stride == r.cols && r.wideStride == r.cols {
		r.rows, r.cols = 1, r.rows*r.cols
	}
	stored = stored.Slice(r.start, (r.rows-1)*r.stride+r.cols)
	wide = wide[: (r.rows-1)*r.wideStride+r.cols : len(wide)]
	v, words := &c.conversion, sizeOf[T]()/4
	v.Wide, v.Stored = kernel.Elements[float32](bufferOf(wide)), kernel.Elements[byte](stored)
	v.Rows, v.Cols, v.WideStride, v.StoredStride = r.rows, r.cols*words, r.wideStride*words, r.stride*words
	const bytesAhead = 2048
	v.Ahead = bytesAhead
	if r.rows > 1 {
		size := stored.Type.Size()
		v.Ahead = kernel.CeilDiv(bytesAhead, max(r.cols*size, kernel.Alignment)) * r.stride * size
	}
	codecs := c.codecs
	if v.Cols < codecs.Shortest {
		codecs = &simd.PortableCodecs
	}
	switch stored.Type {
	case typeOf[T]():
		return codecs.Float32
	case kernel.Float16:
		return codecs.Float16
	case kernel.BFloat16:
		return codecs.BFloat16
	case kernel.Uint8:
		return codecs.Uint8
	default:
		return codecs.Float64
	}
}

// cast goes through float32, a chunk at a time.
func cast(codecs *simd.Codecs, c kernel.Cast) {
	if c.Src.Type == c.Dst.Type {
		copyBuffer(kernel.Copy(c))
		return
	}
	parallel.Loop(c.Src.Len, grain, castBody{c, codecs})
}

type castBody struct {
	kernel.Cast
	codecs *simd.Codecs
}

func (c *castBody) Run(lo, hi int) {
	v := converter[float32]{c.codecs, singleScratch.get()}
	defer singleScratch.put(v.scratch)
	for ; lo < hi; lo += chunk {
		r := span(lo, min(chunk, hi-lo))
		wide := v.chunks[0][:r.cols]
		switch {
		case c.Dst.Type == kernel.Float32:
			v.widen(kernel.Elements[float32](c.Dst)[lo:], c.Src, r)
			continue
		case c.Src.Type == kernel.Float32:
			wide = kernel.Elements[float32](c.Src)[lo:]
		case c.Src.Type == kernel.Float64:
			for i, x := range kernel.Elements[float64](c.Src)[lo:][:r.cols] {
				wide[i] = kernel.RoundToOdd(x)
			}
		default:
			v.widen(wide, c.Src, r)
		}
		v.narrow(c.Dst, wide, r)
	}
}
