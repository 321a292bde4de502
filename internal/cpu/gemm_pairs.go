package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// kernelsFor chooses the CPU's own dot products, if it has them, for two factors of bfloat16. Those take two terms of
// the depth in the place of one float32, and otherwise work as the plain microkernels do. An odd depth ends with a zero.
func kernelsFor[T simd.Float](set *simd.Set[T], a, b matrix) *simd.GEMM[T] {
	if set.GEMM.Pairs != nil && a.Type == kernel.BFloat16 && b.Type == kernel.BFloat16 && a.rows == nil && b.rows == nil {
		return set.GEMM.Pairs
	}
	return &set.GEMM
}

func termsPerElement[T simd.Float](g *simd.GEMM[T]) int {
	if g.Interleave != nil {
		return 2
	}
	return 1
}

func (g *gemm[T]) paired() bool { return termsPerElement(g.GEMM) == 2 }

// elements is the depth as the microkernels count it.
func (g *gemm[T]) elements(depth int) int {
	if g.paired() {
		return (depth + 1) / 2
	}
	return depth
}

// readPairs is read for rows that run along the depth, which are pairs already.
func (g *gemm[T]) readPairs(m matrix, area int, s stored) (values []T, stride int) {
	if m.stride%2 == 0 && s.cols%2 == 0 {
		return viewOf[T](m, s), m.stride / 2
	}
	stride = g.elements(s.cols)
	values = g.area(area, s.rows*stride)
	src, dst := kernel.Elements[uint16](m.Buffer)[s.row*m.stride+s.column:], kernel.Elements[uint16](bufferOf(values))
	for i := range s.rows {
		row := dst[2*i*stride:][:2*stride]
		row[len(row)-1] = 0
		copy(row, src[i*m.stride:][:s.cols])
	}
	return values, stride
}

// interleave makes a row of pairs of every two rows of a part of m.
func (g *gemm[T]) interleave(dst []T, pitch int, m matrix, s stored) {
	vectors := s.cols / g.Lanes
	if s.rows > 1 && vectors > 0 {
		g.packing = simd.Pack[T]{Dst: dst, Src: viewOf[T](m, s), Depth: s.rows / 2, Panels: vectors, Stride: m.stride, Pitch: pitch}
		g.Interleave(&g.packing)
	}
	src, pairs := kernel.Elements[uint16](m.Buffer)[s.row*m.stride+s.column:], kernel.Elements[uint32](bufferOf(dst))
	if s.cols%g.Lanes != 0 {
		for i := range s.rows / 2 {
			for j := vectors * g.Lanes; j < s.cols; j++ {
				pairs[i*pitch+j] = uint32(src[2*i*m.stride+j]) | uint32(src[(2*i+1)*m.stride+j])<<16
			}
		}
	}
	if s.rows%2 == 1 {
		for j, v := range src[(s.rows-1)*m.stride:][:s.cols] {
			pairs[s.rows/2*pitch+j] = uint32(v)
		}
	}
}
