package cpu

import "github.com/fusegrad/fusegrad/internal/cpu/simd"

// transposeByStrips is transposeInto, with the GEMM's microkernel for the whole strips and steps.
func (s *scratch[T]) transposeByStrips(set *simd.Set[T], dst []T, dstStride int, src []T, srcStride, rows, cols int) {
	strip, reader := set.GEMM.Strip, &set.GEMM.Plain
	wholeRows, wholeCols := rows/strip*strip, cols/reader.Step*reader.Step
	if wholeRows == 0 || wholeCols == 0 {
		transposeInto(dst, dstStride, src, srcStride, rows, cols)
		return
	}
	for i := 0; i < wholeRows; i += strip {
		s.packing = simd.Pack[T]{
			Dst: dst[i:][:(wholeCols-1)*dstStride+strip], Src: src[i*srcStride:][:(strip-1)*srcStride+wholeCols],
			Depth: wholeCols, Stride: srcStride, Pitch: dstStride,
		}
		reader.PackStrip(&s.packing)
	}
	if wholeRows < rows {
		transposeInto(dst[wholeRows:], dstStride, src[wholeRows*srcStride:], srcStride, rows-wholeRows, wholeCols)
	}
	if wholeCols < cols {
		transposeInto(dst[wholeCols*dstStride:], dstStride, src[wholeCols:], srcStride, rows, cols-wholeCols)
	}
}

// transposeInto copies the transpose of a small matrix of rows × cols. Its inner loop runs along the longer side.
func transposeInto[T simd.Float](dst []T, dstStride int, src []T, srcStride, rows, cols int) {
	if rows < cols {
		for i := range rows {
			for j, v := range src[i*srcStride:][:cols] {
				dst[j*dstStride+i] = v
			}
		}
		return
	}
	for j := range cols {
		row := dst[j*dstStride:][:rows]
		for i := range row {
			row[i] = src[i*srcStride+j]
		}
	}
}
