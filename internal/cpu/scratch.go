package cpu

import (
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// maxLines is the most lines that one group holds.
const maxLines = 1024

// scratch is the working memory of one task.
type scratch[T simd.Float] struct {
	a, b, c, acc [maxLines]T // one number per line
	zeros        [chunk]T    // never written
	totals       [maxLines]float64
	partials     []T
	areas        [4][]T
	chunks       [3][chunk]T // staged operands
	temporary    [chunk]T    // used in staging
	masks        maskScratch[T]
	arguments[T]
}

// arguments are those of the microkernels, kept here so that they are not allocated for each call.
type arguments[T simd.Float] struct {
	conversion    simd.Convert
	tile          simd.Tile[T]
	drain         simd.Drain[T]
	product, edge simd.Product[T]
	packing       simd.Pack[T]
}

// area returns n elements of the i-th growable area, with stale contents.
func (s *scratch[T]) area(i, n int) []T {
	if len(s.areas[i]) < n {
		s.areas[i] = kernel.Elements[T](kernel.NewHost(kernel.Uint8, n*sizeOf[T]()))
	}
	return s.areas[i][:n]
}

func sizeOf[T simd.Float]() int { return int(unsafe.Sizeof(T(0))) }

// scratchPool is a free list. Unlike a sync.Pool it outlasts collections, so a
// warm step never allocates; it holds one scratch per task that ever ran at once.
type scratchPool[T simd.Float] struct {
	mu   sync.Mutex
	free []*scratch[T]
}

var (
	singleScratch scratchPool[float32]
	doubleScratch scratchPool[float64]
)

func (p *scratchPool[T]) get() *scratch[T] {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) == 0 {
		return new(scratch[T])
	}
	s := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return s
}

func (p *scratchPool[T]) put(s *scratch[T]) {
	s.arguments = arguments[T]{} // or they would keep tensors alive
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, s)
}
