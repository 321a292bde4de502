package dist

import (
	"bytes"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/mpi"
)

// All ranks go through one sequence of events: checks, and collectives. A check
// compares the sequences at once. A small collective sends nothing extra; instead a rank
// that stands still tells its neighbours where, and they compare that with their own.

// event is a place in the sequence. It is sent as it lies in memory.
type event struct {
	rank, number int64
	digest       uint64 // of all events so far
	text         [200]byte
}

func (e *event) buffer() kernel.Buffer {
	return kernel.Buffer{Type: kernel.Uint8, Len: int(unsafe.Sizeof(*e)), Host: unsafe.Pointer(e)}
}

func (e event) String() string { return string(bytes.TrimRight(e.text[:], "\x00")) }

func (e event) followedBy(what string) event {
	digest := fnv.New64a()
	_, _ = fmt.Fprint(digest, e.digest, what)
	next := event{rank: e.rank, number: e.number + 1, digest: digest.Sum64()}
	copy(next.text[:], what)
	return next
}

func (e event) differsFrom(other event) error {
	if e.text == other.text {
		return fmt.Errorf("this rank and rank %d ran different collectives before %v", other.rank, e)
	}
	return fmt.Errorf("the ranks disagree: rank %d reached %v, where rank %d reached %v", e.rank, e, other.rank, other)
}

type history struct {
	mu     sync.Mutex
	count  int64
	recent [1024]event
}

func (h *history) at(number int64) (e event, known bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	e = h.recent[number%int64(len(h.recent))]
	return e, e.number == number
}

func (h *history) latest() event {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.recent[h.count%int64(len(h.recent))]
}

func (w *World) record(what string) event {
	h := &w.history
	e := h.latest().followedBy(what)
	e.rank = int64(w.Rank())
	h.mu.Lock()
	defer h.mu.Unlock()
	h.count, h.recent[e.number%int64(len(h.recent))] = e.number, e
	return e
}

// agree returns when all ranks have come to the same point by the same way.
func (w *World) agree(what string) error {
	if err := w.usable(); err != nil || w.Size() == 1 {
		return err
	}
	return w.compare(w.comm, w.record(what))
}

// confirm compares, within the group, what other groups may have differently.
func (g *group) confirm(what string) error {
	if g.comm.Size == 1 {
		return nil
	}
	return g.world.compare(g.comm, g.world.history.latest().followedBy(what))
}

// meet is confirm for every step: it sends 16 bytes, and the texts only if they differ.
func (g *group) meet(what string) error {
	if g.checks.Size == 1 {
		return nil
	}
	mine := g.world.history.latest().followedBy(what)
	digest := float64(mine.digest >> 11) // exact
	extremes := [2]float64{digest, -digest}
	b := kernel.Buffer{Type: kernel.Float64, Len: len(extremes), Host: unsafe.Pointer(&extremes)}
	g.world.count(&g.world.traffic.Checks, b.Bytes())
	if err := g.checks.AllReduce(b, true); err != nil || extremes[0] == -extremes[1] {
		return err
	}
	return g.world.compare(g.checks, mine)
}

func (w *World) compare(among mpi.Comm, mine event) error {
	all := make([]event, among.Size)
	all[among.Rank] = mine
	whole := all[0].buffer()
	whole.Len *= len(all)
	w.count(&w.traffic.Checks, mine.buffer().Len)
	err := among.AllGather(whole, all[among.Rank].buffer())
	if i := slices.IndexFunc(all, func(e event) bool { return e.digest != mine.digest }); err == nil && i >= 0 {
		err = mine.differsFrom(all[i])
	}
	if err != nil {
		w.fail(err)
	}
	return err
}

// patience is how long a rank stands still before it tells its neighbours.
const patience = time.Second

func (w *World) watch() (stop func()) {
	if w.Size() == 1 {
		return func() {}
	}
	done := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		d := watchdog{World: w, waiting: map[int64]event{}}
		for ticks := time.Tick(patience); ; {
			select {
			case <-done:
				return
			case <-ticks:
				if err := errors.Join(w.linkErr(), d.look()); err != nil {
					w.fail(err)
				}
			}
		}
	})
	return func() { close(done); watching.Wait() }
}

type watchdog struct {
	*World
	seen, told int64
	waiting    map[int64]event // where each neighbour last stood still
}

func (d *watchdog) look() error {
	now := d.history.latest()
	if now.number == d.seen && now.number != d.told {
		for _, step := range []int{1, d.Size() - 1} {
			if err := d.comm.Send((d.Rank()+step)%d.Size(), now.buffer()); err != nil {
				return err
			}
		}
		d.told = now.number
	}
	d.seen = now.number
	for theirs := new(event); ; d.waiting[theirs.rank] = *theirs {
		received, err := d.comm.TryReceive(theirs.buffer())
		if err != nil {
			return err
		}
		if !received {
			break
		}
	}
	for _, theirs := range d.waiting {
		if mine, known := d.history.at(theirs.number); known && mine.digest != theirs.digest {
			return mine.differsFrom(theirs)
		}
	}
	return nil
}
