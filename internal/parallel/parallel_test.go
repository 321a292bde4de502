package parallel

import (
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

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

func TestHelpersDoNotPileUpWhileEveryThreadIsBusy(t *testing.T) {
	const workers = 4
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(workers))
	var stop atomic.Bool
	defer stop.Store(true)
	for range workers {
		go func() {
			for !stop.Load() {
				continue
			}
		}()
	}
	before, most := runtime.NumGoroutine(), 0
	for range 1000 {
		For(workers, func(int) {})
		most = max(most, runtime.NumGoroutine()-before)
	}
	require.Less(t, most, 4*workers)
}
