//go:build unix

package simd

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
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
			want := Pack[T]{Dst: make([]T, rows*cols), Src: draw[T](r, (rows-1)*(cols+1)+cols, 1), Depth: depth, Panels: panels, Stride: cols + 1}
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

func TestProductsThatDoNotPack(t *testing.T) {
	eachAccelerated(t, testUnpacked[float32], testUnpacked[float64])
}

func testUnpacked[T Float](t *testing.T, set *Set[T]) {
	r := rand.New(rand.NewPCG(1, 2))
	regions := []guarded{newGuarded(t, 64<<10), newGuarded(t, 64<<10), newGuarded(t, 64<<10)}
	for i, kernel := range slices.Concat(set.GEMM.MultiplyInPlace[:], set.GEMM.Dots[:]) {
		for size := 1; size <= 11; size++ {
			rows, panels := i%PanelRows+1, 1+size%3
			n, depth := panels*set.GEMM.Width, size
			down, across := n+1, 1
			if i >= PanelRows {
				n, depth = panels*DotColumns, size*HalfStep
				down, across = 1, depth+1
			}
			p := Product[T]{Depth: depth, Panels: panels, ARow: depth + 1, BRow: down * across, CRow: n + 2, InitRow: n + 2}
			a, b, c := draw[T](r, (rows-1)*p.ARow+depth, -1), draw[T](r, (depth-1)*down+(n-1)*across+1, -1), draw[T](r, (rows-1)*p.CRow+n, -1)
			want := slices.Clone(c)
			for at := range rows * n * depth {
				row, j, k := at/depth/n, at/depth%n, at%depth
				want[row*p.CRow+j] += a[row*p.ARow+k] * b[k*down+j*across]
			}
			for _, at := range bothGuards {
				p.A, p.B, p.C = place(regions[0], at, a), place(regions[1], at, b), place(regions[2], at, c)
				p.Init = p.C
				kernel(&p)
				require.Equal(t, want, p.C, "kernel %d, depth %d", i, depth)
			}
		}
	}
}
