package blas_test

import (
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	gonumblas "gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad"
	"github.com/fusegrad/fusegrad/ops/blas"
)

type gemm[T any] func(tA, tB gonumblas.Transpose, m, n, k int, alpha T, a []T, lda int, b []T, ldb int, beta T, c []T, ldc int)

// The elements are multiples of 1/8, so any order of addition gives the same sums.
func agrees[T float32 | float64](t *testing.T, ours, theirs gemm[T]) {
	t.Helper()
	r := rand.New(rand.NewPCG(1, 2))
	size := func() int { return []int{0, 1, 2, 7, 12, 13, 64, 97, 270, 600}[r.IntN(10)] }
	matrix := func(rows, cols int) (gonumblas.Transpose, []T, int) {
		transpose := []gonumblas.Transpose{gonumblas.NoTrans, gonumblas.NoTrans, gonumblas.Trans, gonumblas.ConjTrans}[r.IntN(4)]
		if transpose != gonumblas.NoTrans {
			rows, cols = cols, rows
		}
		stride := max(cols, 1) + r.IntN(3)
		data := make([]T, max(rows-1, 0)*stride+cols)
		for i := range data {
			data[i] = T(r.IntN(17)-8) / 8
		}
		return transpose, data, stride
	}
	for range 150 {
		m, n, k := size(), size(), size()
		tA, a, lda := matrix(m, k)
		tB, b, ldb := matrix(k, n)
		alpha, beta, ldc := []T{1, 1, 1, 2}[r.IntN(4)], []T{0, 0, 1, 1, 0.5}[r.IntN(5)], max(n, 1)+r.IntN(3)
		want := slices.Repeat([]T{3}, m*ldc)
		if beta == 0 && m*n > 0 {
			want[0] = T(math.NaN()) // which must not be read
		}
		got := slices.Clone(want)
		theirs(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, want, ldc)
		ours(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, got, ldc)
		require.True(t, slices.Equal(want, got), "%c%c %d×%d×%d, alpha %v, beta %v", tA, tB, m, n, k, alpha, beta)
	}
}

func TestGEMMAgreesWithGonum(t *testing.T) {
	agrees(t, blas.Implementation{}.Sgemm, gonum.Implementation{}.Sgemm)
	agrees(t, blas.Implementation{}.Dgemm, gonum.Implementation{}.Dgemm)
}

func TestAShortSliceGetsGonumsComplaint(t *testing.T) {
	four := make([]float32, 4)
	require.PanicsWithValue(t, "blas: insufficient length of b", func() {
		blas.Implementation{}.Sgemm(gonumblas.NoTrans, gonumblas.NoTrans, 2, 2, 2, 1, four, 2, four[:3], 2, 0, four, 2)
	})
}

func TestNativeProductsKeepTheirGradients(t *testing.T) {
	gorgonia.Use(blas.Implementation{})
	defer gorgonia.Use(gonum.Implementation{})
	random := func(shape ...int) grad.Input {
		r, data := rand.New(rand.NewPCG(1, 2)), make([]float64, tensor.Shape(shape).TotalSize())
		for i := range data {
			data[i] = r.NormFloat64()
		}
		return grad.Input{Value: tensor.New(tensor.WithShape(shape...), tensor.WithBacking(data))}
	}
	for _, c := range []grad.Case{
		{Op: func(in ...*gorgonia.Node) (*gorgonia.Node, error) { return gorgonia.Mul(in[0], in[1]) }, Inputs: []grad.Input{random(20, 35), random(35, 9)}},
		{Op: func(in ...*gorgonia.Node) (*gorgonia.Node, error) {
			return gorgonia.BatchedMatMul(in[0], in[1], false, true)
		}, Inputs: []grad.Input{random(3, 5, 7), random(3, 4, 7)}},
	} {
		_, err := grad.Check(c)
		require.NoError(t, err)
	}
}

func Example() {
	gorgonia.Use(blas.Implementation{})

	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(2, 2), tensor.WithBacking([]float32{1, 2, 3, 4})), gorgonia.WithName("x"))
	y := gorgonia.Must(gorgonia.Mul(x, x))
	if err := gorgonia.NewTapeMachine(g).RunAll(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(y.Value().Data())
	// Output: [7 10 15 22]
}
