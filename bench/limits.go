package main

import (
	"fmt"
	"slices"
	"time"
	"unsafe"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// limits are what the hardware does in a second.
type limits struct {
	bytes            float64 // that a copy reads and writes
	flops, halfFlops float64
}

func (l limits) String() string {
	text := fmt.Sprintf("a copy moves %.1f GB/s; the peak is %.0f GFLOP/s", l.bytes/1e9, l.flops/1e9)
	if l.halfFlops != l.flops {
		text += fmt.Sprintf(", or %.0f in half types", l.halfFlops/1e9)
	}
	return text
}

// share is the time that moving w's data or doing its arithmetic must take, whichever is longer, over the time that it took.
func (l limits) share(w workload, r result) float64 {
	flops := l.flops
	if w.Dtype != "float32" {
		flops = l.halfFlops
	}
	return max(w.traffic()/l.bytes, w.flops()/flops) / r.seconds
}

// copyRate is the bytes a second that a copy reads and writes, if it is far larger than the caches.
func (s *suite) copyRate() (float64, error) {
	w := forward("copy", "float32", 1<<14, 1<<12)
	if s.dev.gpu != nil {
		w.Shape[0] = 1 << 17
	}
	// A low limit would flatter every row. A card that was idle copies slowly at first, and a shared CPU is seldom at its best.
	c, err := s.sampleAlone(w, recipes[w.Op].fused, max(s.budget, 300*time.Millisecond))
	if err != nil {
		return 0, err
	}
	if s.dev.gpu == nil {
		return w.traffic() / slices.Min(c.samples), nil
	}
	return w.traffic() / median(c.samples), nil
}

func (s *suite) measureLimits() (l limits, err error) {
	rate := func(w workload, of func(workload) float64) float64 {
		var r result
		if err == nil {
			r, err = s.alone(w, recipes[w.Op].fused)
		}
		return of(w) / r.seconds
	}
	l.bytes, err = s.copyRate()
	if s.dev.gpu != nil {
		l.flops = rate(forward("linear", "float32", 8192, 4096, 4096), workload.flops)
		l.halfFlops = rate(forward("linear", "bfloat16", 16384, 4096, 8192), workload.flops)
		return l, err
	}
	if err == nil {
		l.flops, err = peakOfCPU()
	}
	l.halfFlops = l.flops
	return l, err
}

// peakOfCPU runs the product's microkernel on every core, on operands that stay in the first-level cache.
func peakOfCPU() (best float64, err error) {
	const depth, calls, turns = 2048, 2000, 100 // many, as a shared machine is seldom at its best
	isa, err := cpu.ISA()
	if err != nil {
		return 0, err
	}
	gemm := &isa.Float32.GEMM
	zeros := func(n int) []float32 { return kernel.Elements[float32](kernel.NewHost(kernel.Float32, n)) }
	for range turns {
		start := time.Now()
		parallel.For(threads(), func(int) {
			// Strides of 0 repeat one row of each operand.
			p := simd.Product[float32]{A: zeros(depth), B: zeros(gemm.Width), C: zeros(gemm.Width), Init: zeros(gemm.Width), Depth: depth, Panels: 1}
			p.Next = uintptr(unsafe.Pointer(&p.B[0]))
			for range calls {
				gemm.MultiplyInPlace[simd.PanelRows-1](&p)
			}
		})
		best = max(best, float64(threads()*calls*2*simd.PanelRows*depth*gemm.Width)/time.Since(start).Seconds())
	}
	return best, nil
}

// products is how many a workload takes for each of its forward pass.
func (w workload) products() float64 {
	if w.Backward {
		return 3
	}
	return 1
}

// traffic is the fewest bytes that the workload can move, where that may bound it.
func (w workload) traffic() float64 {
	r, size, s := recipes[w.Op], float64(dtypes[w.Dtype].Size()), w.Shape
	switch {
	case w.Op == "segments":
		return w.products() * size * float64(s[0]*(s[1]*(s[2]+s[3])+s[2]*s[3]))
	case w.Backward:
		size *= r.trainingPasses
	default:
		size *= r.forwardPasses
	}
	return size * float64(tensor.Shape(s).TotalSize())
}

func (w workload) hasProducts() bool { return w.flops() > 0 || w.Lengths != nil }

// meanKeys is the length of the document that a query of attention is in, on average. A causal query sees half as many keys.
func (w workload) meanKeys() (mean float64) {
	if w.Window != 0 {
		window := float64(min(w.Window, w.Shape[2]))
		return window * (2 - window/float64(w.Shape[2]))
	}
	for _, padding := range w.Padding {
		length := float64(w.Shape[2] - padding)
		mean += length * length / float64(w.Shape[0]*w.Shape[2])
	}
	if w.Documents == nil && w.Padding == nil {
		return float64(w.Shape[2])
	}
	for _, length := range w.Documents {
		mean += float64(length*length) / float64(w.Shape[2])
	}
	return mean
}

// flops counts those of the matrix products.
func (w workload) flops() float64 {
	size := float64(tensor.Shape(w.Shape).TotalSize())
	switch w.Op {
	case "linear", "blas", "linear-loss", "master-loss", "segments":
		return 2 * size * w.products() * float64(100-w.Ignored) / 100
	case "frozen", "frozen-loss": // no product for the weights' gradient
		return 2 * size * min(w.products(), 2) * float64(100-w.Ignored) / 100
	case "linear-divergence": // and the teacher's logits
		return 2 * size * (w.products() + 1)
	case "experts": // three matrices for each expert that a token takes
		return 6 * size / float64(w.Shape[3]) * w.products()
	case "attention": // two products of half the scores, and five more backward
		return size * w.meanKeys() * (2 + 2.5*(w.products()-1))
	default:
		return 0
	}
}
