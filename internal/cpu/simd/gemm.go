package simd

// PanelRows is the most rows that one GEMM microkernel call computes.
const PanelRows = 6

// GEMM holds the microkernels of a matrix product. A panel is Depth rows of
// PanelRows (for A) or Width (for B) elements, packed.
//
// All of them take an element's sum in one way: term by term along Depth, in one
// accumulator. So an element has the same bits whichever of them computes it.
type GEMM[T Float] struct {
	Width int
	Strip int // the columns of Reader.PackStrip; it divides Width
	Lanes int // the columns of Narrow; it divides Strip
	Depth int // at which Depth KiB of packed B stay in the second-level cache
	// DotColumns are those of Reader.Dots. Up to LongStreams rows it prefetches nothing, and each column should read on through memory from call to call.
	DotColumns, LongStreams int
	// ExtendRows is the most for which Reader.Extend is faster than packing B.
	ExtendRows int
	// Multiply[n-1] computes n rows from a row-major A, and MultiplyPacked[n-1] from a panel.
	Multiply, MultiplyPacked [PanelRows]func(*Product[T])
	// MultiplyInPlace is Multiply with a row-major B that is not packed.
	MultiplyInPlace [PanelRows]func(*Product[T])
	// Narrow and NarrowPacked are Multiply and MultiplyPacked for Panels × Lanes columns of a row-major B.
	Narrow, NarrowPacked [PanelRows]func(*Product[T])
	// PackA and PackB cut Depth rows of Src into panels. PackBT does the same for
	// the transpose of Src, so each panel comes from Width rows.
	PackA, PackB, PackBT func(*Pack[T])
	// Plain reads a B of T. The others are empty for float64, and in the portable set: there, widen B first.
	Plain, Float16, BFloat16 Reader[T]

	// Crowded, if set, has the same Depth and shorter vectors, so it reads fewer rows of a transposed B at once.
	// Its SlabDots are faster than Dots on rows that all fall into one set of the cache.
	Crowded *GEMM[T]
	// Pairs, if the CPU has dot products of bfloat16, is this GEMM with two of those in place of each element of A
	// and of B. It takes subnormal numbers for 0. It has no MultiplyInPlace, and no Reader but Plain.
	Pairs *GEMM[T]
	// Interleave, which only Pairs has, makes Depth rows of Panels × Lanes pairs from twice as many rows of Src.
	Interleave func(*Pack[T])
	// Tiles, which Pairs may have, takes the place of its other products. It is Multiply for TileSide rows and Panels × TileSide
	// columns, whose sums begin at Init. Depth is a multiple of TileSide/2, and the rows of a panel of B are BRow apart.
	// For each TileSide columns it prefetches two rows of the next A, which are NextStep bytes apart.
	Tiles func(*Product[T])
}

// TileSide is the rows and the columns that GEMM.Tiles takes at a time, and the terms.
const TileSide = 32

// Reader holds the microkernels that read B where it lies, in one storage format. If that is
// a half type, the slice B or Src holds two-byte elements, and its stride counts those.
type Reader[T Float] struct {
	// Step divides HalfStep. For Dots and PackStrip, Depth is a multiple of it.
	Step int
	// Dots[n-1] is Multiply for DotColumns columns of a transposed B, which it transposes in registers. It ignores Panels.
	Dots [PanelRows]func(*Product[T])
	// SlabDots[n-1], up to LongStreams rows, is Dots for Lanes columns. It adds the sum of the
	// first Slab terms, and then that of any others, which are no more. It prefetches each row of B from Next on.
	SlabDots [PanelRows]func(*Product[T])
	// Extend[n-1] is MultiplyInPlace, but its sums begin at Init, and nothing is added to them at the end.
	// It alone takes ADepth.
	Extend [PanelRows]func(*Product[T])
	// PackRows is PackB. PackStrip transposes Strip rows of Src, and ignores Panels.
	PackRows, PackStrip func(*Pack[T])
}

// Product asks for C = Init + A·B over Panels panels of B. The other integers
// are strides. Init may be C, and an InitRow of 0 repeats one row.
type Product[T Float] struct {
	A, B, C, Init             []T
	Depth, Panels             int
	ARow, BRow, CRow, InitRow int
	ADepth                    int
	// Next is the A of the next call. Multiply prefetches two of its rows with each panel, and Narrow all.
	// For the others it is the next B. MultiplyInPlace and Extend prefetch as much of that as they read of theirs.
	Next uintptr
	// NextStep is the bytes by which Dots moves on from Next for each cache line of B that it reads.
	NextStep int
	// Multiply and MultiplyPacked also prefetch a rectangle of memory, unless FetchStep is 0. For each FetchPeriod bytes of B that
	// they read, they move Fetch on by FetchStep. At FetchEnd it goes to the next row, which is FetchRow bytes on and FetchWidth long.
	Fetch, FetchEnd                 uintptr
	FetchStep, FetchWidth, FetchRow int
	Slab                            int // for SlabDots
}

// FetchPeriod paces the prefetching of a Product.
const FetchPeriod = 256

// Pack asks for Panels panels in Dst. Stride is between the rows of Src.
type Pack[T Float] struct {
	Dst, Src              []T
	Depth, Panels, Stride int
	// Pitch is between the panels of Dst for PackA, and between its rows for PackStrip and Interleave.
	Pitch int
}
