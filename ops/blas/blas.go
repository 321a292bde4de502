// Package blas speeds up the matrix products of any Gorgonia model, with one line:
//
//	gorgonia.Use(blas.Implementation{})
//
// The setting is for the whole process, and reaches Mul, BatchedMatMul and their gradients.
package blas

import (
	"unsafe"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Implementation is gonum's BLAS with this library's GEMM. Gonum keeps the calls
// that Gorgonia never makes (alpha ≠ 1, or beta other than 0 and 1), and those
// with bad arguments, on which it panics as the interface requires.
type Implementation struct{ gonum.Implementation }

// Sgemm computes C = alpha·A·B + beta·C, where either factor may be transposed.
func (i Implementation) Sgemm(tA, tB blas.Transpose, m, n, k int, alpha float32, a []float32, lda int, b []float32, ldb int, beta float32, c []float32, ldc int) {
	if !gemm(kernel.Float32, tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) {
		i.Implementation.Sgemm(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
	}
}

// Dgemm is Sgemm in float64.
func (i Implementation) Dgemm(tA, tB blas.Transpose, m, n, k int, alpha float64, a []float64, lda int, b []float64, ldb int, beta float64, c []float64, ldc int) {
	if !gemm(kernel.Float64, tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) {
		i.Implementation.Dgemm(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
	}
}

// gemm reports whether it has done the product.
func gemm[T float32 | float64](t kernel.Type, tA, tB blas.Transpose, m, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int) bool {
	valid := alpha == 1 && (beta == 0 || beta == 1) && min(m, n, k) > 0
	matrix := func(data []T, transpose blas.Transpose, rows, cols, stride int) kernel.Buffer {
		if transpose == blas.Trans || transpose == blas.ConjTrans {
			rows, cols = cols, rows
		} else if transpose != blas.NoTrans {
			valid = false
		}
		valid = valid && stride >= cols && len(data) >= cols && (len(data)-cols)/stride >= rows-1
		return kernel.Buffer{Type: t, Len: len(data), Host: unsafe.Pointer(unsafe.SliceData(data))}
	}
	product := kernel.MatMul{
		Batch: 1, M: m, N: n, K: k, TransA: tA != blas.NoTrans, TransB: tB != blas.NoTrans, Accumulate: beta == 1,
		A: matrix(a, tA, m, k, lda), B: matrix(b, tB, k, n, ldb), C: matrix(c, blas.NoTrans, m, n, ldc),
		StrideA: lda, StrideB: ldb, StrideC: ldc,
	}
	return valid && cpu.Backend{}.Run("gemm", product) == nil
}
