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
	keptTotals   [3][maxLines]float64
	labels       [maxLines]int32
	partials     []T
	areas        [12][]T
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

// freeList keeps scratch memory. Unlike a sync.Pool it outlasts collections, so a
// warm step never allocates; it holds one item for each task that ever ran at once.
type freeList[E any] struct {
	mu   sync.Mutex
	free []*E
}

func (l *freeList[E]) get() *E {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.free) == 0 {
		return new(E)
	}
	item := l.free[len(l.free)-1]
	l.free = l.free[:len(l.free)-1]
	return item
}

func (l *freeList[E]) put(item *E) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.free = append(l.free, item)
}

type scratchPool[T simd.Float] struct{ freeList[scratch[T]] }

var (
	singleScratch scratchPool[float32]
	doubleScratch scratchPool[float64]
	lentScratch   freeList[kernel.Buffer]
)

func (p *scratchPool[T]) put(s *scratch[T]) {
	s.arguments = arguments[T]{} // or they would keep tensors alive
	p.freeList.put(s)
}

// WithScratch implements kernel.Workshop.
func (Backend) WithScratch(bytes int, use func(kernel.Buffer) error) error {
	b := lentScratch.get()
	defer lentScratch.put(b)
	if b.Len < bytes {
		*b = kernel.NewHost(kernel.Uint8, bytes)
	}
	return use(b.Slice(0, bytes))
}
