package main

import "math"

type isa struct {
	name        string
	bytes       int // of a vector
	gemmVectors int // across a GEMM tile
	gemmDepth   int // suits the second-level caches that come with it
	dotSums     int // the registers that Dots can spare for sums
	dotStrips   int // across a call of Dots
	longStreams int // as in simd.GEMM
	extendRows  int // likewise
}

type element struct {
	name     string
	bytes    int
	mantissa int
	bias     int
	// Coefficients of (2^f − 1)/f on [−½, ½], lowest first.
	exp2, exp2m1 []float64
	// With t = 1/(1 + x/4), Φ(−x) is t·exp(−x²/2) times this polynomial in t − ½.
	normalTail []float64
}

var (
	avx2   = isa{"avx2", 32, 2, 256, 6, 1, 3, 24}
	avx512 = isa{"avx512", 64, 4, 512, 12, 2, 0, 48}
	neon   = isa{"neon", 16, 4, 512, 12, 2, 0, 48}

	single = element{
		name: "float32", bytes: 4, mantissa: 23, bias: 127,
		// Minimax fits: 2^f within 1.1e-7, and 2^f − 1 within 2.2e-8, both relative.
		exp2:   []float64{0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273},
		exp2m1: []float64{0.693147182, 0.240226492, 0.0555035733, 0.00961823761, 0.00133907353, 0.000154035122},
		// Interpolated at Chebyshev points up to x = 14; within 1.3e-8, relative.
		normalTail: []float64{
			0.188821285, 0.303948309, 0.387136684, 0.37304537,
			0.241626755, 0.0602340056, -0.0564189392, -0.0503141721,
			0.0128807507, 0.0153836033,
		},
	}
	double = element{
		name: "float64", bytes: 8, mantissa: 52, bias: 1023,
		// The first term that 13 leave out is 4e-18.
		exp2: taylor(13), exp2m1: taylor(13),
		// Up to x = 39; within 3e-16.
		normalTail: []float64{
			0.18882128260393788, 0.30394832098594587, 0.38713740074221886, 0.37304371591938834,
			0.24158629956279787, 0.060321511724744474, -0.055675077795880532, -0.052186190140491508,
			0.008534032257219144, 0.029580136744880154, -0.00048841383210530755, -0.017993820752773618,
			0.0007321657302237285, 0.012121892314651108, -0.0025605410981800673, -0.008354241346056333,
			0.0043201738467586251, 0.0050548967134891459, -0.0050056934545755017, -0.0019108453871827633,
			0.0036500993457525125, -3.8113354601078826e-05, -0.001012235021344153,
		},
	}
)

func taylor(terms int) []float64 {
	c := []float64{math.Ln2}
	for n := 2; n <= terms; n++ {
		c = append(c, c[n-2]*math.Ln2/float64(n))
	}
	return c
}

type target struct {
	isa  isa
	elem element
}

func (t target) name() string { return t.isa.name + "F" + t.elem.name[1:] }
func (t target) lanes() int   { return t.isa.bytes / t.elem.bytes }

func (t target) precision() element { return t.elem }

// bitsOf rounds v to the element type.
func (t target) bitsOf(v float64) uint64 {
	if t.elem.bytes == 4 {
		return uint64(math.Float32bits(float32(v)))
	}
	return math.Float64bits(v)
}
