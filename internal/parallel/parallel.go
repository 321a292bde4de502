// Package parallel spreads tasks over GOMAXPROCS goroutines.
package parallel

import (
	"runtime"
	"sync/atomic"
	"time"
)

// linger is how long a helper looks for more work before it exits. Waking a
// thread takes about this long, and a graph's ops follow one another closely.
const linger = 200 * time.Microsecond

type job struct {
	run        func(task int)
	tasks      int64
	next, done atomic.Int64
	seats      atomic.Int64
	panicked   atomic.Pointer[any]
	finished   chan struct{}
}

var (
	latest    atomic.Pointer[job]
	lingering atomic.Int64
)

// Workers is the number of goroutines that For may use.
func Workers() int { return runtime.GOMAXPROCS(0) }

// For calls run for every task in [0, tasks) and returns when all are done. One
// task runs on the caller's goroutine. A panic in any task is raised there too.
func For(tasks int, run func(task int)) {
	helpers := int64(min(tasks, Workers()) - 1)
	if helpers <= 0 {
		for task := range tasks {
			run(task)
		}
		return
	}
	j := &job{run: run, tasks: int64(tasks), finished: make(chan struct{})}
	j.seats.Store(helpers)
	latest.Store(j)
	// A miscount here costs only parallelism: the caller takes whatever is left.
	for range helpers - lingering.Load() {
		go help(j)
	}
	j.work()
	latest.CompareAndSwap(j, nil)
	if !spinUntil(func() bool { return j.done.Load() == j.tasks }) {
		<-j.finished
	}
	if p := j.panicked.Load(); p != nil {
		panic(*p)
	}
}

// Ranges cuts [0, n) into runs of at least grain and calls run on each. The
// cuts depend on the number of workers, so results must not depend on the cuts.
func Ranges(n, grain int, run func(lo, hi int)) {
	const tasksPerWorker = 16
	tasks := min(n/max(grain, 1), Workers()*tasksPerWorker)
	if tasks <= 1 || Workers() == 1 {
		run(0, n)
		return
	}
	For(tasks, func(task int) { run(n*task/tasks, n*(task+1)/tasks) })
}

func help(j *job) {
	for found := true; found; {
		if j.seats.Add(-1) >= 0 {
			j.work()
		}
		lingering.Add(1)
		found = spinUntil(func() bool {
			j = latest.Load()
			return j != nil && j.seats.Load() > 0
		})
		lingering.Add(-1)
	}
}

func (j *job) work() {
	for task := j.next.Add(1) - 1; task < j.tasks; task = j.next.Add(1) - 1 {
		j.runOne(int(task))
	}
}

func (j *job) runOne(task int) {
	defer func() {
		if p := recover(); p != nil {
			kept := p
			j.panicked.Store(&kept)
		}
		if j.done.Add(1) == j.tasks {
			close(j.finished)
		}
	}()
	j.run(task)
}

// spinUntil polls for up to linger, yielding to any goroutine that wants the thread.
func spinUntil(ready func() bool) bool {
	const pollsPerYield = 2000
	for start := time.Now(); time.Since(start) < linger; runtime.Gosched() {
		for range pollsPerYield {
			if ready() {
				return true
			}
		}
	}
	return false
}
