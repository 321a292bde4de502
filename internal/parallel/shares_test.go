package parallel

import (
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSharesAreEvenRunsOfTasks(t *testing.T) {
	var s shares
	s.deal(8, 3)
	got := make([][]int, len(s.dealt()))
	for i := range got {
		for task, ok := s.all[i].claim(); ok; task, ok = s.all[i].claim() {
			got[i] = append(got[i], task)
		}
	}
	require.Equal(t, [][]int{{0, 1}, {2, 3, 4}, {5, 6, 7}}, got)
}

func TestAHelperKeepsItsShareUnlessAnotherHasIt(t *testing.T) {
	var s shares
	for range 2 {
		s.deal(8, 4)
		require.Equal(t, 3, s.adopt(3))
		require.Equal(t, 1, s.adopt(3), "it passes over the caller's")
		require.Equal(t, 2, s.adopt(2))
	}
}

func TestEveryTaskRunsOnceForAnyWorkers(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, workers := range []int{2, 3, mostShares + 2, 7} {
		runtime.GOMAXPROCS(workers)
		for _, tasks := range []int{1000, 2, workers + 1, 0, workers, 3, 2*workers - 1} {
			runs := make([]int, tasks)
			For(tasks, func(task int) { runs[task]++ })
			require.Equal(t, slices.Repeat([]int{1}, tasks), runs, "%d workers", workers)
		}
	}
}

func TestAWorkerGoesOnToTheSharesThatOthersHaveLeft(t *testing.T) {
	var order []int
	j := job{run: func(task int) { order = append(order, task) }}
	j.shares.deal(6, 3)
	_, _ = j.shares.all[callersShare].claim()
	j.work(1)
	require.Equal(t, []int{2, 3, 4, 5, 1}, order)
}
