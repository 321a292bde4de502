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

// job is one call of For. Jobs are used again, and a late helper may still hold one from an
// earlier call. So a helper reads the plain fields only once it has claimed a task.
type job struct {
	run        func(task int)
	shares     shares
	unfinished atomic.Int64
	seats      atomic.Int64
	panicked   atomic.Pointer[any]
	finished   chan struct{} // gets one token for each call
	helper     func()        // made once, since a go statement with arguments allocates
}

var (
	latest    atomic.Pointer[job]
	lingering atomic.Int64
	idleJobs  FreeList[job]
)

// Workers is the number of goroutines that For may use.
func Workers() int { return runtime.GOMAXPROCS(0) }

// For calls run for every task in [0, tasks) and returns when all are done. One task runs
// on the caller's goroutine. A panic in any task is raised there too. Once warm, it allocates nothing.
func For(tasks int, run func(task int)) {
	helpers := int64(min(tasks, Workers()) - 1)
	if helpers <= 0 {
		for task := range tasks {
			run(task)
		}
		return
	}
	j := idleJobs.Get()
	if j.finished == nil {
		j.setUp()
	}
	j.run = run
	j.unfinished.Store(int64(tasks))
	j.shares.deal(tasks, int(helpers)+1)
	j.seats.Store(helpers)
	latest.Store(j)
	// A miscount here costs only parallelism: the caller takes whatever is left.
	for range helpers - lingering.Load() {
		lingering.Add(1) // until it starts, or on a busy machine every call would add more
		go j.helper()
	}
	j.work(callersShare)
	latest.CompareAndSwap(j, nil)
	spinUntil(func() bool { return len(j.finished) > 0 })
	<-j.finished
	panicked := j.panicked.Swap(nil)
	j.run = nil
	idleJobs.Put(j)
	if panicked != nil {
		panic(*panicked)
	}
}

// Tasks is the number of runs of at least grain into which Loop cuts [0, n).
func Tasks(n, grain int) int {
	const tasksPerWorker = 16
	most := n / max(grain, 1)
	if most <= 1 || Workers() == 1 {
		return 1
	}
	return min(most, Workers()*tasksPerWorker)
}

func (j *job) setUp() {
	j.finished = make(chan struct{}, 1)
	j.helper = func() {
		lingering.Add(-1)
		help(j)
	}
}

func help(j *job) {
	own := callersShare + 1
	for found := true; found; {
		if j.seats.Add(-1) >= 0 {
			own = j.shares.adopt(own)
			j.work(own)
		}
		lingering.Add(1)
		found = spinUntil(func() bool {
			j = latest.Load()
			return j != nil && j.seats.Load() > 0
		})
		lingering.Add(-1)
	}
}

// work runs the tasks of one share, and then whatever is left of the others.
func (j *job) work(own int) {
	dealt := j.shares.dealt()
	for i := range dealt {
		s := &dealt[(own+i)%len(dealt)]
		for task, ok := s.claim(); ok; task, ok = s.claim() {
			j.runOne(task)
		}
	}
}

func (j *job) runOne(task int) {
	defer func() {
		if p := recover(); p != nil {
			kept := p
			j.panicked.Store(&kept)
		}
		if j.unfinished.Add(-1) == 0 {
			j.finished <- struct{}{}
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
