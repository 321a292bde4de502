package generate

import (
	"cmp"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The most tokens of prompts in one step. Long pieces use the weights better, but others wait for their next token meanwhile.
const (
	pieceAlone       = 256
	pieceAmongOthers = 64
	// cheapPadding is about as many rows as take as long as one more pass over the weights.
	cheapPadding = 16
)

// share is a sequence's part in a step: its next few tokens.
type share struct {
	*sequence
	count int
}

// finishes reports whether it leaves nothing to read, so that a token can be drawn.
func (s share) finishes() bool { return s.count == s.pending() }

// scheduler decides what each step holds. Sequences start in the order of their arrival. Each takes pages as it
// grows, and when there are none, the youngest gives up its own and goes back to the head of the queue. It
// loses only time by that, since reading its tokens again gives the same bits.
type scheduler struct {
	runner           *runner
	pool             *pool
	batch            int
	waiting, running []*sequence // the oldest first
	shares           []share
}

func newScheduler(r *runner, s settings) *scheduler {
	return &scheduler{runner: r, pool: newPool(pagesFor(s.cacheSize)), batch: s.batch}
}

func (s *scheduler) failAll(err error) {
	for _, q := range slices.Concat(s.running, s.waiting) {
		q.fail(err)
	}
}

// sweep drops the sequences that have ended.
func (s *scheduler) sweep() {
	retire := func(q *sequence) bool {
		if !q.ended.Load() {
			return false
		}
		s.pool.release(q)
		s.runner.adapters.release(q.slot)
		return true
	}
	s.running, s.waiting = slices.DeleteFunc(s.running, retire), slices.DeleteFunc(s.waiting, retire)
}

func (s *scheduler) step() {
	s.makeRoom()
	s.admit()
	if len(s.running) == 0 {
		return
	}
	if err := s.run(s.divide()); err != nil {
		for _, part := range s.shares {
			part.fail(err)
		}
	}
	clear(s.shares) // or they would keep adapters alive
}

func (s *scheduler) makeRoom() {
	for i := 0; i < len(s.running); {
		if s.pool.grow(s.running[i]) {
			i++
			continue
		}
		last := len(s.running) - 1
		s.pool.release(s.running[last])
		s.waiting = slices.Insert(s.waiting, 0, s.running[last])
		s.running = slices.Delete(s.running, last, last+1)
	}
}

// admit keeps a page in hand for each running sequence that may need one, or a newcomer would soon have to leave.
func (s *scheduler) admit() {
	for len(s.waiting) > 0 && len(s.running) < s.batch {
		next, spare := s.waiting[0], 0
		if err := s.loadAdapter(next); err != nil {
			next.fail(err)
			return
		}
		for _, q := range s.running {
			if q.mayGrow() {
				spare++
			}
		}
		if !s.pool.admit(next, spare) {
			return
		}
		if !next.started {
			next.started, next.reused = true, next.cached
		}
		s.waiting[0] = nil
		s.running, s.waiting = append(s.running, next), s.waiting[1:]
	}
}

func (s *scheduler) loadAdapter(q *sequence) error {
	if q.slot != nil {
		return nil
	}
	return q.unlessEnded(func() (err error) {
		q.slot, err = s.runner.adapters.acquire(q.lora)
		return err
	})
}

// divide sets the shares of a step, and returns its rows. Every sequence with one token to read gets that. Of
// the rest, the oldest prompt gets half, so that it cannot starve, and then the shortest come first.
func (s *scheduler) divide() (rows int) {
	s.shares = s.shares[:0]
	decoding, prompted := 0, 0
	for _, q := range s.running {
		s.shares = append(s.shares, share{sequence: q})
		if q.pending() == 1 {
			decoding++
		} else {
			prompted += q.pending()
		}
	}
	rows = rowsFor(decoding, prompted)
	left := rows
	give := func(part *share, most int) {
		n := min(most, part.pending()-part.count)
		part.count, left = part.count+n, left-n
	}
	if oldest := slices.IndexFunc(s.shares, func(part share) bool { return part.pending() > 1 }); oldest >= 0 {
		give(&s.shares[oldest], kernel.CeilDiv(rows-decoding, 2))
	}
	slices.SortStableFunc(s.shares, func(a, b share) int { return cmp.Compare(a.pending(), b.pending()) })
	for i := range s.shares {
		give(&s.shares[i], left)
	}
	s.shares = slices.DeleteFunc(s.shares, func(part share) bool { return part.count == 0 })
	return rows
}

// rowsFor chooses the size of a step's graph, for some sequences that read one token and some tokens of prompts.
func rowsFor(decoding, prompted int) int {
	piece := pieceAlone
	if decoding > 0 {
		piece = pieceAmongOthers
	}
	below, rows := graphSizes(decoding + min(prompted, piece))
	if rows-decoding-prompted > cheapPadding && below > decoding {
		return below
	}
	return rows
}

// graphSizes gives the least of 1, 2, 3, 4, 6, 8, 12, 16 and so on that holds n rows, and the one before it.
func graphSizes(n int) (below, enough int) {
	for enough = 1; enough < n; {
		below, enough = enough, max(2*below, enough+1)
	}
	return below, enough
}

func (s *scheduler) run(rows int) (err error) {
	defer func() {
		if p := recover(); p != nil { // on this goroutine it would end the process
			err = kernel.Recovered(p)
		}
	}()
	// Neighbours with one adapter make one segment of its products.
	slices.SortStableFunc(s.shares, func(a, b share) int { return cmp.Compare(a.slot.index, b.slot.index) })
	drawn, err := s.runner.run(s.shares, rows)
	if err != nil {
		return err
	}
	for _, part := range s.shares {
		s.pool.advance(part.sequence, part.count)
		if part.pending() == 0 {
			part.accept(drawn[0].token, drawn[0].logProb)
			drawn = drawn[1:]
		}
	}
	return nil
}
