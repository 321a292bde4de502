package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A task owns a block of C and needs no other task. For each slab of depth it
// packs its part of B to stay in the second-level cache, and runs six rows of A
// at a time, from the first-level cache, along it. A row-major A is read where
// it lies. The slabs are fixed, so the sums do not depend on how C is cut.
const (
	packedBRow   = 1 << 10 // bytes
	packedARows  = 16 * simd.PanelRows
	flopsPerTask = 1 << 20
)

type gemm[T simd.Float] struct {
	kernel.MatMul
	*simd.GEMM[T]
	*scratch[T]
	a, b, c, bias []T
}

func (e engine[T]) matMul(c kernel.MatMul) {
	height, width := blockOfC(c, e.GEMM.Width, packedBRow/sizeOf[T]())
	down, across := ceilDiv(c.M, height), ceilDiv(c.N, width)
	task := func(i int) {
		batch, row, column := i/(down*across), i/across%down*height, i%across*width
		g := gemm[T]{
			MatMul: c, GEMM: &e.GEMM, scratch: e.scratch.get(), bias: kernel.Elements[T](c.Bias),
			a: kernel.Elements[T](c.A.Slice(batch*c.M*c.K, c.M*c.K)),
			b: kernel.Elements[T](c.B.Slice(batch*c.K*c.N, c.K*c.N)),
			c: kernel.Elements[T](c.C.Slice(batch*c.M*c.N, c.M*c.N)),
		}
		defer e.scratch.put(g.scratch)
		g.block(row, min(height, c.M-row), column, min(width, c.N-column))
	}
	tasks := c.Batch * down * across
	if c.Batch*c.M*c.N*c.K < flopsPerTask {
		for i := range tasks {
			task(i)
		}
		return
	}
	parallel.For(tasks, task)
}

// blockOfC sizes the tasks. Cutting the rows repeats the packing of B, so it is
// done only as far as it takes to keep the workers evenly busy.
func blockOfC(c kernel.MatMul, panel, maxWidth int) (height, width int) {
	const tasksPerWorker, minHeight = 3, 8 * simd.PanelRows
	panels := ceilDiv(c.N, panel)
	across := ceilDiv(panels, maxWidth/panel)
	width = ceilDiv(panels, across) * panel
	workers := min(parallel.Workers(), c.Batch*c.M*c.N*c.K/flopsPerTask)
	down := 1
	for workers > 1 && c.M/(down+1) >= minHeight {
		if tasks := c.Batch * across * down; tasks%workers == 0 || tasks >= tasksPerWorker*workers*2 {
			break
		}
		down++
	}
	if spare := workers / (c.Batch * across * down); spare > 1 {
		width = ceilDiv(width/panel, spare) * panel
	}
	return ceilDiv(ceilDiv(c.M, down), simd.PanelRows) * simd.PanelRows, width
}

func (g *gemm[T]) block(row, height, column, width int) {
	for k := 0; k < g.K; k += g.Depth {
		depth := min(g.Depth, g.K-k)
		p := &g.product
		p.B, p.Depth, p.CRow = g.packB(k, depth, column, width), depth, g.N
		for top := row; top < row+height; top += packedARows {
			rows := min(packedARows, row+height-top)
			var packed []T
			if g.TransA {
				packed = g.area(1, packedARows*g.Depth)
				g.pack(g.PackA, packed, g.a[k*g.M+top:], g.M, depth, simd.PanelRows, rows, false)
			}
			for i := 0; i < rows; i += simd.PanelRows {
				n := min(simd.PanelRows, rows-i)
				if g.TransA {
					p.A = packed[i*depth:]
				} else {
					p.A, p.ARow = g.a[(top+i)*g.K+k:][:(n-1)*g.K+depth], g.K
				}
				p.Next = uintptr(unsafe.Pointer(&p.A[0])) + uintptr(simd.PanelRows*p.ARow*sizeOf[T]())
				p.C = g.c[(top+i)*g.N+column:][:(n-1)*g.N+width]
				switch {
				case k > 0:
					p.Init, p.InitRow = p.C, g.N
				case g.bias != nil:
					p.Init, p.InitRow = g.bias[column:column+width], 0
				default:
					p.Init, p.InitRow = g.zeros[:width], 0
				}
				g.multiply(p, n, width)
			}
		}
	}
}

// multiply runs the microkernel along whole panels, and through a spare tile for the last part of one.
func (g *gemm[T]) multiply(p *simd.Product[T], rows, width int) {
	microkernel := g.Multiply[rows-1]
	if g.TransA {
		microkernel = g.MultiplyPacked[rows-1]
	}
	if p.Panels = width / g.Width; p.Panels > 0 {
		microkernel(p)
	}
	done := p.Panels * g.Width
	if done == width {
		return
	}
	edge := &g.edge
	*edge = *p
	edge.B, edge.Panels = p.B[done*p.Depth:], 1
	edge.C, edge.CRow, edge.Init, edge.InitRow = g.acc[:], g.Width, g.zeros[:], 0
	microkernel(edge)
	for i := range rows {
		c, init := p.C[i*p.CRow:], p.Init[i*p.InitRow:]
		for j := done; j < width; j++ {
			c[j] = init[j] + edge.C[i*g.Width+j-done]
		}
	}
}

func (g *gemm[T]) packB(k, depth, column, width int) []T {
	packed := g.area(0, g.Depth*packedBRow/sizeOf[T]())
	if g.TransB {
		g.pack(g.PackBT, packed, g.b[column*g.K+k:], g.K, depth, g.Width, width, true)
	} else {
		g.pack(g.PackB, packed, g.b[k*g.N+column:], g.N, depth, g.Width, width, false)
	}
	return packed
}

// pack packs n columns: whole panels with the microkernel, and the rest padded.
func (g *gemm[T]) pack(whole func(*simd.Pack[T]), dst, src []T, stride, depth, panel, n int, transposed bool) {
	panels := n / panel
	if panels > 0 {
		g.packing = simd.Pack[T]{Dst: dst[:panels*panel*depth], Src: src, Depth: depth, Panels: panels, Stride: stride}
		whole(&g.packing)
	}
	if done := panels * panel; done < n {
		skip := done
		if transposed {
			skip *= stride
		}
		rest := simd.Pack[T]{Dst: dst[done*depth:], Src: src[skip:], Depth: depth, Panels: 1, Stride: stride}
		simd.PackPanels(&rest, panel, n-done, transposed)
	}
}
