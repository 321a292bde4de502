package cpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// productTypes are those of A, B and C.
var productTypes = [][3]kernel.Type{
	{kernel.Float32, kernel.Float32, kernel.Float32},
	{kernel.Float64, kernel.Float64, kernel.Float64},
	{kernel.Float32, kernel.BFloat16, kernel.Float32},
	{kernel.Float32, kernel.Float16, kernel.Float32},
	{kernel.BFloat16, kernel.BFloat16, kernel.Float32},
	{kernel.BFloat16, kernel.BFloat16, kernel.BFloat16},
	{kernel.Float16, kernel.Float16, kernel.Float16},
}

func pickOne[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// randomMatrix has NaN between its rows.
func randomMatrix(r *rand.Rand, t kernel.Type, rows, cols int, transposed bool) (b kernel.Buffer, stride int) {
	if transposed {
		rows, cols = cols, rows
	}
	stride = cols + pickOne(r, 0, 0, 1, 2)
	b = kernel.NewHost(t, (rows-1)*stride+cols)
	for i := range b.Len {
		b.SetFloat(i, math.NaN())
		if i%stride < cols {
			b.SetFloat(i, 2*r.Float64()-1)
		}
	}
	return b, stride
}

func randomProduct(r *rand.Rand, types [3]kernel.Type, m, n, k int) kernel.MatMul {
	c := kernel.MatMul{Batch: 1, M: m, N: n, K: k, TransA: r.IntN(3) == 0, TransB: r.IntN(2) == 0}
	c.A, c.StrideA = randomMatrix(r, types[0], m, k, c.TransA)
	c.B, c.StrideB = randomMatrix(r, types[1], k, n, c.TransB)
	c.C, c.StrideC = randomMatrix(r, types[2], m, n, false)
	if r.IntN(3) == 0 {
		c.Bias, _ = randomMatrix(r, types[2], 1, n, false)
	} else {
		c.Accumulate = !types[2].IsHalf() && r.IntN(2) == 0
	}
	return c
}

// partOf is some rows of c and its first columns, with a copy of C.
func partOf(c kernel.MatMul, row, rows, columns int) kernel.MatMul {
	whole := c.C
	c.M, c.N, c.C = rows, columns, kernel.NewHost(whole.Type, whole.Len-row*c.StrideC)
	copy(kernel.Elements[byte](c.C), kernel.Elements[byte](whole.From(row*c.StrideC)))
	if !c.TransA {
		row *= c.StrideA
	}
	c.A = c.A.From(row)
	return c
}

// element is a true element of the product, and the sum of the sizes of its terms.
func element(c kernel.MatMul, i, j int) (sum, size float64) {
	if c.Accumulate {
		sum = c.C.Float(i*c.StrideC + j)
	} else if c.Bias.Present() {
		sum = c.Bias.Float(j)
	}
	size = math.Abs(sum)
	at := func(b kernel.Buffer, stride, row, column int, transposed bool) float64 {
		if transposed {
			row, column = column, row
		}
		return b.Float(row*stride + column)
	}
	for k := range c.K {
		term := at(c.A, c.StrideA, i, k, c.TransA) * at(c.B, c.StrideB, k, j, c.TransB)
		sum, size = sum+term, size+math.Abs(term)
	}
	return sum, size
}

// requireRight checks the last column of a result, and one more element of each row.
func requireRight(t *testing.T, r *rand.Rand, c kernel.MatMul, result kernel.Buffer) {
	t.Helper()
	unit := map[kernel.Type]float64{kernel.Float64: 0x1p-53, kernel.Float32: 0x1p-24, kernel.Float16: 0x1p-11, kernel.BFloat16: 0x1p-8}
	for i := range c.M {
		for _, j := range []int{r.IntN(c.N), c.N - 1} {
			want, size := element(c, i, j)
			require.InDelta(t, want, result.Float(i*c.StrideC+j), 8*unit[c.C.Type.Compute()]*size+unit[c.C.Type]*math.Abs(want)+unit[c.C.Type]*0x1p-13)
		}
	}
}

func TestAnElementOfAProductDependsOnNoOtherRowColumnOrThread(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, isa := range append(simd.Available(), emulatedTiles()) {
		restore, r := Force(isa), rand.New(rand.NewPCG(1, 2))
		for i := range 8 * len(productTypes) {
			n, k := pickOne(r, 1, 16, 40, 83, 128, 291), pickOne(r, 1, 7, 16, 99, 336, 709, 1312)
			if isa.Name == "portable" { // it is slow
				n = min(n, 40)
			}
			c := randomProduct(r, productTypes[i%len(productTypes)], 151, n, k)
			t.Run(fmt.Sprint(isa.Name, "/", i), func(t *testing.T) { testParts(t, r, c) })
		}
		restore()
	}
}

// Such rows compete for the cache, and a few rows of A then go through them two slabs at a time.
func TestRowsOfBThatAreWholePagesApartChangeNoBit(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	r := rand.New(rand.NewPCG(1, 2))
	for _, isa := range simd.Available()[1:] {
		restore := Force(isa)
		for _, types := range productTypes {
			for _, k := range []int{336, 704, 1008, 2048} {
				c := randomProduct(r, types, 30, 72, k)
				c.TransA, c.TransB, c.StrideB = false, true, 2048
				c.A, c.StrideA = randomMatrix(r, types[0], c.M, k, false)
				c.B, _ = randomMatrix(r, types[1], 1, c.N*c.StrideB, false)
				t.Run(fmt.Sprint(isa.Name, types, k), func(t *testing.T) { testParts(t, r, c) })
			}
		}
		restore()
	}
}

// A worker keeps its widened rows of A from one block to the next, but not into the next matrix.
func TestEachMatrixOfAHalfBatchHasItsOwnRows(t *testing.T) {
	const batch, m, n, k = 3, 30, 40, 24
	o := operands{random: rand.New(rand.NewPCG(1, 2))}
	c := kernel.MatMul{Batch: batch, M: m, N: n, K: k, StrideA: k, StrideB: n, StrideC: n}
	c.A, c.B, c.C = o.floats(kernel.Float16, batch*m*k), o.floats(kernel.Float16, batch*k*n), o.buffer(kernel.Float16, batch*m*n)
	require.NoError(t, Backend{}.Run("", c))
	for i := range batch {
		one := c
		one.A, one.B = c.A.From(i*m*k), c.B.From(i*k*n)
		requireRight(t, o.random, one, c.C.From(i*m*n))
	}
}

func testParts(t *testing.T, r *rand.Rand, c kernel.MatMul) {
	t.Logf("%+v", c)
	whole := partOf(c, 0, c.M, c.N)
	require.NoError(t, Backend{}.Run("", whole))
	requireRight(t, r, c, whole.C)
	size := c.C.Type.Size()
	for _, rows := range []int{1, 2 + r.IntN(5), 7 + r.IntN(12), 19 + r.IntN(46), c.M} {
		rows = min(rows, c.M)
		runtime.GOMAXPROCS(pickOne(r, 1, 2, 3, 8))
		row := r.IntN(c.M - rows + 1)
		part := partOf(c, row, rows, pickOne(r, c.N, 1+r.IntN(c.N)))
		want := slices.Clone(kernel.Elements[byte](part.C))
		for i := range rows {
			copy(want[i*c.StrideC*size:], kernel.Elements[byte](whole.C.Slice((row+i)*c.StrideC, part.N)))
		}
		require.NoError(t, Backend{}.Run("", part))
		require.True(t, slices.Equal(want, kernel.Elements[byte](part.C)), "%d rows from %d, and %d columns", rows, row, part.N)
	}
}

func TestARowOfASegmentHasTheBitsOfADenseProduct(t *testing.T) {
	const n, k = 100, 720
	lengths := []int32{1, 0, 5, 150, 20}
	for _, isa := range append(simd.Available(), emulatedTiles()) {
		restore, r := Force(isa), rand.New(rand.NewPCG(1, 2))
		for i, types := range slices.Concat(productTypes[:3], productTypes[5:], productTypes[:3], productTypes[5:]) {
			o := operands{random: r}
			c := kernel.MatMul{Batch: 1, M: 176, N: n, K: k, TransB: i%2 == 0}
			c.A, c.B, c.C = o.floats(types[0], c.M*k), o.floats(types[1], n*k), o.buffer(types[2], c.M*n)
			segments := kernel.Segments{Rows: c.M, Weights: 1, Bounds: o.buffer(kernel.Int32, len(lengths)), Indices: o.buffer(kernel.Int32, len(lengths))}
			copy(kernel.Elements[int32](segments.Bounds), lengths)
			y := o.buffer(types[2], c.M*n)
			require.NoError(t, Backend{}.Run("", kernel.Sequence{c, kernel.SegmentMatMul{Segments: segments, K: k, N: n, TransW: c.TransB, X: c.A, W: c.B, Y: y}}))
			require.True(t, slices.Equal(kernel.Elements[byte](c.C), kernel.Elements[byte](y)), "%s, %v, case %d", isa.Name, types, i)
		}
		restore()
	}
}
