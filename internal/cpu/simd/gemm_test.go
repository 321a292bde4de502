//go:build unix

package simd

import (
	"math"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"github.com/x448/float16"
)

var bothGuards = []placement{{}, {atEnd: true}, {gap: 3}}

func TestMultiply(t *testing.T) { eachAccelerated(t, testMultiply[float32], testMultiply[float64]) }

func testMultiply[T Float](t *testing.T, set *Set[T]) {
	r, width := rand.New(rand.NewPCG(1, 2)), set.GEMM.Width
	regions := []guarded{newGuarded(t, 64<<10), newGuarded(t, 64<<10), newGuarded(t, 64<<10), newGuarded(t, 64<<10)}
	for rows := 1; rows <= PanelRows; rows++ {
		for depth := 1; depth <= 40; depth++ {
			panels := 1 + depth%3
			n := panels * width
			p := Product[T]{Depth: depth, Panels: panels, ARow: depth + 1, CRow: n + 2, InitRow: depth % 2 * n}
			kernels, aDepth := set.GEMM.Multiply, 1
			if depth%4 < 2 {
				kernels, p.ARow, aDepth = set.GEMM.MultiplyPacked, 1, PanelRows
			}
			a, b := draw[T](r, (rows-1)*p.ARow+(depth-1)*aDepth+1, -1), draw[T](r, depth*n, -1)
			c, init := draw[T](r, (rows-1)*p.CRow+n, -1), draw[T](r, (rows-1)*p.InitRow+n, -1)
			want := slices.Clone(c)
			for i := range rows {
				for j := range n {
					want[i*p.CRow+j] = init[i*p.InitRow+j]
					for k := range depth {
						want[i*p.CRow+j] += a[i*p.ARow+k*aDepth] * b[(j/width*depth+k)*width+j%width]
					}
				}
			}
			for _, at := range bothGuards {
				p.A, p.B, p.C, p.Init = place(regions[0], at, a), place(regions[1], at, b), place(regions[2], at, c), place(regions[3], at, init)
				// Prefetching changes nothing, and faults nowhere.
				p.Fetch, p.FetchEnd, p.FetchStep, p.FetchWidth, p.FetchRow = 0, 100, 24*at.gap, 100, 4096
				kernels[rows-1](&p)
				require.Equal(t, want, p.C, "%d rows, depth %d", rows, depth)
			}
		}
	}
}

func TestPacking(t *testing.T) { eachAccelerated(t, testPacking[float32], testPacking[float64]) }

func testPacking[T Float](t *testing.T, set *Set[T]) {
	r, from, to := rand.New(rand.NewPCG(1, 2)), newGuarded(t, 128<<10), newGuarded(t, 128<<10)
	for _, c := range []struct {
		pack       func(*Pack[T])
		width      int
		transposed bool
	}{{set.GEMM.PackA, PanelRows, false}, {set.GEMM.PackB, set.GEMM.Width, false}, {set.GEMM.PackBT, set.GEMM.Width, true}} {
		for depth := 1; depth <= 40; depth++ {
			panels := 1 + depth%3
			rows, cols := depth, panels*c.width
			if c.transposed {
				rows, cols = cols, rows
			}
			want := Pack[T]{Dst: make([]T, rows*cols), Src: draw[T](r, (rows-1)*(cols+1)+cols, 1), Depth: depth, Panels: panels, Stride: cols + 1, Pitch: depth * c.width}
			PackPanels(&want, c.width, panels*c.width, c.transposed)
			for _, at := range bothGuards {
				got := want
				got.Src, got.Dst = place(from, at, want.Src), place(to, at, make([]T, rows*cols))
				c.pack(&got)
				require.Equal(t, want.Dst, got.Dst, "width %d, depth %d, transposed %v", c.width, depth, c.transposed)
			}
		}
	}
}

// terms are a product's operands in float64, with B as depth × columns.
type terms struct {
	rows, columns, depth int
	a, b, init           []float64
}

// drawTerms gives a B that every storage format holds exactly, and sums that do round.
func drawTerms(r *rand.Rand, rows, columns, depth int) terms {
	t := terms{rows, columns, depth, make([]float64, rows*depth), draw[float64](r, depth*columns, -1), draw[float64](r, rows*columns, -1)}
	for i := range t.a {
		t.a[i] = r.NormFloat64()
	}
	return t
}

// laidOut copies a rows × columns matrix to one with other strides.
func laidOut[T Float](values []float64, rows, columns, down, across int) []T {
	out := make([]T, (rows-1)*down+(columns-1)*across+1)
	for i, v := range values {
		out[i/columns*down+i%columns*across] = T(v)
	}
	return out
}

// format is a Reader, with the way to store values for it.
type format[T Float] struct {
	*Reader[T]
	narrow func(float32) uint16
}

func formatsOf[T Float](g *GEMM[T]) []format[T] {
	formats := []format[T]{{Reader: &g.Plain}}
	if g.Float16.Step == 0 {
		return formats
	}
	return append(formats,
		format[T]{&g.Float16, func(v float32) uint16 { return float16.Fromfloat32(v).Bits() }},
		format[T]{&g.BFloat16, func(v float32) uint16 { return uint16(math.Float32bits(v) >> 16) }})
}

func (f format[T]) place(g guarded, at placement, values []T) []T {
	if f.narrow == nil {
		return place(g, at, values)
	}
	halves := make([]uint16, len(values))
	for i, v := range values {
		halves[i] = f.narrow(float32(v))
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&place(g, at, halves)[0])), len(halves)/2)
}

func TestEveryProductHasTheBitsOfMultiply(t *testing.T) {
	for _, isa := range Available() {
		t.Run(isa.Name+"/float32", func(t *testing.T) { testSameBits(t, &isa.Float32.GEMM) })
		t.Run(isa.Name+"/float64", func(t *testing.T) { testSameBits(t, &isa.Float64.GEMM) })
	}
}

func testSameBits[T Float](t *testing.T, g *GEMM[T]) {
	debug.SetPanicOnFault(true)
	r := rand.New(rand.NewPCG(1, 2))
	regions := []guarded{newGuarded(t, 64<<10), newGuarded(t, 128<<10), newGuarded(t, 64<<10), newGuarded(t, 64<<10)}
	// check runs a kernel on operands with the given strides, and Multiply on each panel of their packed form.
	check := func(kernel func(*Product[T]), x terms, f format[T], p Product[T], aDepth, bDown, bAcross int) {
		t.Helper()
		p.Depth, p.CRow, p.InitRow = x.depth, x.columns+2, x.columns+1
		want := make([]T, (x.rows-1)*p.CRow+x.columns)
		b, init := laidOut[T](x.b, x.depth, x.columns, x.columns, 1), laidOut[T](x.init, x.rows, x.columns, p.InitRow, 1)
		for j := 0; j < x.columns; j += g.Width {
			n, packed, sums := min(g.Width, x.columns-j), make([]T, x.depth*g.Width), make([]T, x.rows*g.Width)
			PackPanels(&Pack[T]{Dst: packed, Src: b[j:], Depth: x.depth, Panels: 1, Stride: x.columns}, g.Width, n, false)
			a := laidOut[T](x.a, x.rows, x.depth, x.depth, 1)
			g.Multiply[x.rows-1](&Product[T]{A: a, B: packed, C: sums, Init: sums, Depth: x.depth, Panels: 1, ARow: x.depth, CRow: g.Width, InitRow: g.Width})
			for i := range x.rows * n {
				want[i/n*p.CRow+j+i%n] = init[i/n*p.InitRow+j+i%n] + sums[i/n*g.Width+i%n]
			}
		}
		for _, at := range bothGuards {
			p.A = place(regions[0], at, laidOut[T](x.a, x.rows, x.depth, p.ARow, aDepth))
			p.B = f.place(regions[1], at, laidOut[T](x.b, x.depth, x.columns, bDown, bAcross))
			p.C, p.Init = place(regions[2], at, make([]T, len(want))), place(regions[3], at, init)
			kernel(&p)
			require.Equal(t, want, p.C, "%d rows, depth %d", x.rows, x.depth)
		}
	}
	for rows := 1; rows <= PanelRows; rows++ {
		for size := 1; size <= 19; size += 3 {
			plain, panels, vectors := format[T]{}, 1+size%2, 1+size%(g.Width/g.Lanes)
			n := panels * g.Width
			inPlace := Product[T]{Panels: panels, ARow: size + 1, BRow: n + 1}
			transposedA := Product[T]{Panels: panels, ARow: 1, ADepth: rows + 2, BRow: n + 1}
			check(g.MultiplyInPlace[rows-1], drawTerms(r, rows, n, size), plain, inPlace, 1, n+1, 1)
			x := drawTerms(r, rows, vectors*g.Lanes, size)
			check(g.Narrow[rows-1], x, plain, Product[T]{Panels: vectors, ARow: size + 1, BRow: g.Width + 1}, 1, g.Width+1, 1)
			check(g.NarrowPacked[rows-1], x, plain, Product[T]{Panels: vectors, ARow: 1, BRow: g.Width + 1}, PanelRows, g.Width+1, 1)
			for _, f := range formatsOf(g) {
				depth := size * f.Step
				check(f.Dots[rows-1], drawTerms(r, rows, g.DotColumns, depth), f, Product[T]{ARow: depth + 1, BRow: depth + 3}, 1, 1, depth+3)
				if rows <= g.LongStreams {
					check(f.SlabDots[rows-1], drawTerms(r, rows, g.Lanes, depth), f, Product[T]{ARow: depth, BRow: depth + 3, Slab: depth}, 1, 1, depth+3)
				}
				x := drawTerms(r, rows, n, size)
				clear(x.init)
				check(inTwoParts(f.Extend[rows-1], f.narrow != nil), x, f, transposedA, rows+2, n+1, 1)
			}
		}
	}
}

func TestTwoSlabsAtOnceHaveTheBitsOfOneAfterTheOther(t *testing.T) {
	eachAccelerated(t, testSlabDots[float32], testSlabDots[float64])
}

func testSlabDots[T Float](t *testing.T, set *Set[T]) {
	g, r, left, right := &set.GEMM, rand.New(rand.NewPCG(1, 2)), newGuarded(t, 64<<10), newGuarded(t, 64<<10)
	for _, f := range formatsOf(g) {
		for i := range 30 * g.LongStreams {
			rows, slab := 1+i%g.LongStreams, (1+r.IntN(12))*f.Step
			x := drawTerms(r, rows, g.Lanes, slab+(1+r.IntN(slab/f.Step))*f.Step)
			a, b := laidOut[T](x.a, rows, x.depth, x.depth, 1), laidOut[T](x.b, x.depth, g.Lanes, 1, x.depth)
			add := func(sums []T, from, depth, slab int) {
				at := bothGuards[i%len(bothGuards)]
				f.SlabDots[rows-1](&Product[T]{
					A: place(left, at, a[from:]), B: f.place(right, at, b[from:]), C: sums, Init: sums,
					Depth: depth, Slab: slab, ARow: x.depth, BRow: x.depth, CRow: g.Lanes, InitRow: g.Lanes,
				})
			}
			want, got := laidOut[T](x.init, rows, g.Lanes, g.Lanes, 1), laidOut[T](x.init, rows, g.Lanes, g.Lanes, 1)
			add(want, 0, slab, slab)
			add(want, slab, x.depth-slab, x.depth-slab)
			add(got, 0, x.depth, slab)
			require.Equal(t, want, got, "%d rows, depth %d, slabs of %d", rows, x.depth, slab)
		}
	}
}

// inTwoParts has Extend go on from the sums that it left after two terms.
func inTwoParts[T Float](extend func(*Product[T]), halves bool) func(*Product[T]) {
	return func(p *Product[T]) {
		first, rest := *p, *p
		first.Depth = min(2, p.Depth)
		extend(&first)
		if p.Depth <= 2 {
			return
		}
		skip := 2 * p.BRow
		if halves {
			skip /= 2
		}
		rest.A, rest.B, rest.Depth, rest.Init, rest.InitRow = p.A[2*p.ADepth:], p.B[skip:], p.Depth-2, p.C, p.CRow
		extend(&rest)
	}
}

func TestPackingEachFormat(t *testing.T) {
	for _, isa := range Available() {
		t.Run(isa.Name+"/float32", func(t *testing.T) { testPackingFormats(t, &isa.Float32.GEMM) })
		t.Run(isa.Name+"/float64", func(t *testing.T) { testPackingFormats(t, &isa.Float64.GEMM) })
	}
}

func testPackingFormats[T Float](t *testing.T, g *GEMM[T]) {
	debug.SetPanicOnFault(true)
	r, from, to := rand.New(rand.NewPCG(1, 2)), newGuarded(t, 128<<10), newGuarded(t, 128<<10)
	for _, f := range formatsOf(g) {
		for size := 1; size <= 9; size++ {
			depth, n := size*f.Step, 2*g.Width
			strip, rows := draw[float64](r, depth*g.Strip, 1), laidOut[T](draw[float64](r, size*n, 1), size, n, n+1, 1)
			wantStrip, wantRows := laidOut[T](strip, depth, g.Strip, g.Width, 1), make([]T, size*n)
			PackPanels(&Pack[T]{Dst: wantRows, Src: rows, Depth: size, Panels: 2, Stride: n + 1}, g.Width, n, false)
			for _, at := range bothGuards {
				src := f.place(from, at, laidOut[T](strip, depth, g.Strip, 1, depth+1))
				p := Pack[T]{Dst: place(to, at, make([]T, len(wantStrip))), Src: src, Depth: depth, Stride: depth + 1, Pitch: g.Width}
				f.PackStrip(&p)
				require.Equal(t, wantStrip, p.Dst, "a strip of depth %d", depth)
				p = Pack[T]{Dst: place(to, at, make([]T, len(wantRows))), Src: f.place(from, at, rows), Depth: size, Panels: 2, Stride: n + 1}
				f.PackRows(&p)
				require.Equal(t, wantRows, p.Dst, "%d rows", size)
			}
		}
	}
}
