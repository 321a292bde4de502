package parallel

import (
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

// markStarts adds to each index one more than the start of its range.
type markStarts struct{ marks []int }

func (b *markStarts) Run(lo, hi int) {
	for i := lo; i < hi; i++ {
		b.marks[i] += lo + 1
	}
}

func TestLoopByCutsAtEachStepForAnyWorkers(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, workers := range []int{1, 4} {
		runtime.GOMAXPROCS(workers)
		for n := range 40 {
			step := 1 + n%7
			got, want := make([]int, n), make([]int, n)
			for i := range want {
				want[i] = i/step*step + 1
			}
			LoopBy(n, step, markStarts{got})
			assert.Equal(t, want, got)
		}
	}
}

// countVisits counts in each row, with a loop of its own kind inside if there are several.
type countVisits struct{ rows [][]int }

func (b *countVisits) Run(lo, hi int) {
	for i := lo; i < hi; i++ {
		if len(b.rows) == 1 {
			b.rows[0][i]++
			continue
		}
		Loop(len(b.rows[i]), i, countVisits{b.rows[i : i+1]})
	}
}

func TestLoopsNestAndCoverEachIndexOnceFromManyCallers(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for n := 1; n < 100; n++ {
				rows := [][]int{make([]int, n), make([]int, 2*n), make([]int, 3*n)}
				Loop(len(rows), 1, countVisits{rows})
				assert.Equal(t, slices.Repeat([]int{1}, 6*n), slices.Concat(rows...))
			}
		})
	}
	callers.Wait()
}
