package parallel

import (
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

const (
	mostShares   = 128 // more workers than that double up
	callersShare = 0
)

// shares gives each worker a run of consecutive tasks. Workers then write far apart, and each finds its part of a
// tensor in its own caches at the next op. That matters most where cores have no last-level cache in common.
type shares struct {
	count atomic.Int64
	all   [mostShares]share
}

// share is the tasks that are left of one run.
type share struct {
	end       int // read only after a claim
	unclaimed atomic.Int64
	adopted   atomic.Bool
	_         cpu.CacheLinePad
}

// deal opens the tasks to claims. Those of the last deal must all be claimed.
func (s *shares) deal(tasks, workers int) {
	c := cuts{n: tasks, ranges: min(workers, mostShares)}
	s.count.Store(int64(c.ranges))
	for i := range c.ranges {
		run := &s.all[i]
		run.end = c.start(i + 1)
		run.adopted.Store(i == callersShare)
		run.unclaimed.Store(int64(run.end - c.start(i)))
	}
}

func (s *shares) dealt() []share { return s.all[:s.count.Load()] }

// adopt picks a helper's share: the one that it had last, or else the next that has no worker.
func (s *shares) adopt(last int) int {
	dealt := s.dealt()
	for i := range dealt {
		next := (last + i) % len(dealt)
		if !dealt[next].adopted.Swap(true) {
			return next
		}
	}
	return last
}

// claim takes the first task that is left.
func (s *share) claim() (task int, ok bool) {
	if s.unclaimed.Load() <= 0 { // most are empty by the time that others look, and a load takes the line from no one
		return 0, false
	}
	left := s.unclaimed.Add(-1)
	if left < 0 {
		return 0, false
	}
	return s.end - 1 - int(left), true
}
