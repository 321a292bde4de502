// Package simd holds the CPU microkernels. Each makes one pass over a tile and
// knows nothing of shapes, threads or ops. The assembly comes from ./gen, and
// portable.go gives the Go loop that each routine equals.
package simd

//go:generate go -C gen run .

// Float is a type that kernels compute in.
type Float interface{ float32 | float64 }

// Tile is Rows × Cols elements of each of X, Y, Z and Out, with Stride between
// rows. Out may be an input. A, B, C and Acc hold one number per line: per row
// for Kernel.Rows and Kernel.Stream, per column for Kernel.Columns.
type Tile[T Float] struct {
	X, Y, Z, Out []T
	A, B, C, Acc []T
	Rows, Cols   int
	Stride       int
	// Kernels that have time to spare prefetch a tile like this one at Next, and
	// those with two inputs another at NextToo. Its elements have NextSize bytes, which is 0 for no prefetching.
	Next, NextToo uintptr
	NextSize      int
	K             T
}

// Kernel is one formula in each layout. Its routines check no bounds.
type Kernel[T Float] struct {
	Rows, Columns func(*Tile[T])
	// Stream, if set, is Rows with stores that bypass the cache. Call Fence
	// before another goroutine reads them.
	Stream func(*Tile[T])

	Float16, BFloat16 HalfKernels[T]
}

// HalfKernels are variants of Rows for the passes that need the speed. In each,
// the slices that its index names hold two-byte elements, and Cols is a multiple
// of HalfStep. Most are nil.
type HalfKernels[T Float] [HalfOut << 1]func(*Tile[T])

// The bits of an index into HalfKernels.
const (
	HalfX = 1 << iota
	HalfY
	HalfOut
)

// HalfStep is the number of lanes of the widest vector.
const HalfStep = 16

// Set is every kernel for one element type and instruction set. Below, e is
// 2^(K·(x − a)): exactly 0 where it would be subnormal, and undefined where it
// would overflow.
type Set[T Float] struct {
	Max          Kernel[T] // acc = max(acc, x); on a line with NaN, anything
	Min          Kernel[T] // acc = min(acc, x); likewise
	Sum          Kernel[T] // acc += x − a, along a row in float64
	Dot          Kernel[T] // acc += x·y
	WeightedSum  Kernel[T] // acc += (x − a)·y where y ≠ 0
	CountEqual   Kernel[T] // acc += [x = a]
	ExpSum       Kernel[T] // acc += e
	ExpStore     Kernel[T] // out = e; acc += e
	ExpAffine    Kernel[T] // out = e·b + c
	ExpAndTies   Kernel[T] // out = e·b + [x = a]·c
	Affine       Kernel[T] // out = (x − a)·b + c
	Product      Kernel[T] // out = (x − a)·y·K
	KeptProduct  Kernel[T] // the same, but 0 where y = 0
	Hide         Kernel[T] // out = c where y > a, and x elsewhere
	MinusExp     Kernel[T] // out = (x − a·exp(y))·K
	Axpby        Kernel[T] // out = x·a + y·b
	AxpbySquared Kernel[T] // out = x·a + y²·b
	AdamStep     Kernel[T] // out = x·a − b·y / (√z·c + K)
	Tanh         Kernel[T] // out = tanh(x·K·ln2/2)
	TanhGrad     Kernel[T] // out = x·(1 − y²)
	SquareSum    Kernel[T] // acc += (x − a)²
	MulAdd       Kernel[T] // out = x·y + z
	Combine      Kernel[T] // out = x·a + y·b + c
	Gap          Kernel[T] // out = ((x − a) − (y − b))·z, but 0 where z = 0
	GapSum       Kernel[T] // acc += the same
	// MixtureLog is out = p·log(p/m), and acc += out, for p = x·a and m = p·K + y·b in [0, 1]. It is 0 where p is.
	MixtureLog    Kernel[T]
	ShortSum      Kernel[T] // acc += x − a, in T throughout
	Normalize     Kernel[T] // out = n·y + z, for n = (x − a)·b + c
	NormalizedDot Kernel[T] // acc += n·(y·z)
	NormalizeGrad Kernel[T] // out = (y·z − n)·K
	SumFrom       Kernel[T] // acc += x − a, unless that is below b
	CountFrom     Kernel[T] // acc += 1, unless x − a is below b
	Excess        Kernel[T] // out = max((x − a) − b, 0)
	Kept          Kernel[T] // out = x − a, but 0 where y = 0, and NaN where y is not finite
	KeptSum       Kernel[T] // acc += the same
	// These are as in kernel.Activation.
	GELU, GELUGrad, SwiGLU, SwiGLUGrad Kernel[T]

	Functions Functions[T]

	Drain func(*Drain[T])
	GEMM  GEMM[T]
}

// DrainStep is the multiple to which Drain may round N up.
const DrainStep = 4

// Drain asks for the first N of Acc to be added to Totals, and cleared.
type Drain[T Float] struct {
	Totals []float64
	Acc    []T
	N      int
}
