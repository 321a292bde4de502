package parallel

import (
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRangesCoverEachIndexOnceFromManyCallers(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for n := 1; n < 300; n++ {
				visits := make([]int, n)
				Ranges(n, n%7, func(lo, hi int) {
					for i := lo; i < hi; i++ {
						visits[i]++
					}
				})
				assert.Equal(t, slices.Repeat([]int{1}, n), visits)
			}
		})
	}
	callers.Wait()
}

func TestAPanicReachesTheCaller(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	for bad := range 20 {
		require.PanicsWithValue(t, bad, func() {
			For(20, func(task int) {
				if task == bad {
					panic(bad)
				}
			})
		})
	}
}
