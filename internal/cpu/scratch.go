package cpu

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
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
	areas        [16][]T
	chunks       [3][chunk]T // staged operands
	temporary    [chunk]T    // used in staging
	masks        maskScratch[T]
	arguments[T]
}

// arguments are those of the microkernels and of a loop's body, kept here so that they are not allocated for each call.
type arguments[T simd.Float] struct {
	group         group[T]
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

type scratchPool[T simd.Float] struct{ idle parallel.FreeList[scratch[T]] }

var (
	singleScratch scratchPool[float32]
	doubleScratch scratchPool[float64]
	lentScratch   parallel.FreeList[kernel.Buffer]
)

func (p *scratchPool[T]) get() *scratch[T] { return p.idle.Get() }

func (p *scratchPool[T]) put(s *scratch[T]) {
	s.arguments, s.masks.masking = arguments[T]{}, masking{} // or they would keep tensors alive
	p.idle.Put(s)
}

// borrow returns at least so many bytes, with stale contents. The caller must put them back in lentScratch.
func borrow(bytes int) *kernel.Buffer {
	b := lentScratch.Get()
	if !b.Present() || b.Len < bytes {
		*b = kernel.NewHost(kernel.Uint8, bytes)
	}
	return b
}

// WithScratch implements kernel.Executor.
func (Backend) WithScratch(bytes int, use func(kernel.Buffer) error) error {
	b := borrow(bytes)
	defer lentScratch.Put(b)
	return use(b.Slice(0, bytes))
}
