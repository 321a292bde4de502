package dist

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/mpi"
)

// World is all the processes of a job, which are its ranks.
type World struct {
	comm     mpi.Comm
	launched bool
	gpuLink  string // the user's choice
	ended    atomic.Bool
	history  history
	groups   map[string]*members // by the sizes of a mesh and which of its axes they span

	mu      sync.Mutex
	warned  map[string]bool
	traffic Traffic
	linkers []kernel.Linker // the devices that have joined others
}

var started atomic.Bool

// Run calls program on this process's part of the world.
//
// With several ranks, a failure ends them all, since the others would wait for
// ever: if program returns an error, a collective op fails or the ranks disagree,
// Run prints the rank and the cause and aborts the job. Under mpirun it can be called once.
//
// It is an error if a launcher started several processes that MPI cannot join, as srun does without --mpi=pmix.
func Run(program func(*World) error) error {
	w, err := newWorld(program != nil)
	if err != nil {
		return fmt.Errorf("dist.Run: %w", err)
	}
	defer w.ended.Store(true)
	if !w.launched {
		if err := mpi.CheckWorld(1); err != nil {
			return fmt.Errorf("dist.Run: %w", err)
		}
		return program(w)
	}
	if w.comm, err = mpi.Init(); err != nil {
		return fmt.Errorf("dist.Run: %w", err)
	}
	stopWatching := w.watch()
	returned := false
	defer func() {
		if p := recover(); p != nil {
			w.fail(fmt.Errorf("panic: %v\n%s", p, debug.Stack()))
			panic(p)
		}
		if !returned {
			w.fail(errors.New("the program's goroutine exited"))
		}
	}()
	err, returned = program(w), true
	if err != nil {
		w.fail(err)
	}
	agreed := w.agree("the end of the program")
	stopWatching()
	return errors.Join(err, agreed, mpi.Finalize())
}

func newWorld(hasProgram bool) (*World, error) {
	w := &World{comm: mpi.Comm{Size: 1}, launched: mpi.Launched(), gpuLink: os.Getenv(gpuLinkVariable), groups: map[string]*members{}, warned: map[string]bool{}}
	switch {
	case !hasProgram:
		return nil, errors.New("the program is nil")
	case w.gpuLink != "" && w.gpuLink != viaNCCL && w.gpuLink != viaHost:
		return nil, fmt.Errorf("%s is %q; want %s, %s or nothing", gpuLinkVariable, w.gpuLink, viaNCCL, viaHost)
	case w.launched && started.Swap(true):
		return nil, errors.New("it was called before, and MPI cannot start twice in a process")
	}
	return w, nil
}

// Rank numbers this process, from 0.
func (w *World) Rank() int { return w.comm.Rank }

// Size is the number of ranks.
func (w *World) Size() int { return w.comm.Size }

// LocalRank numbers this process among those on its computer. Give it to cuda.Open.
func (*World) LocalRank() int { return mpi.LocalRank() }

// fail ends the job, unless there is no other rank to be left waiting.
func (w *World) fail(cause error) {
	if w.Size() > 1 && !w.ended.Load() {
		fmt.Fprintf(os.Stderr, "dist: rank %d of %d: %v\n", w.Rank(), w.Size(), cause)
		mpi.Abort()
	}
}

// warnOnce logs on the first rank alone, so that a job says it once.
func (w *World) warnOnce(message string, detail slog.Attr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.Rank() == 0 && !w.warned[message] {
		w.warned[message] = true
		slog.Warn(message, detail)
	}
}

func (w *World) usable() error {
	switch {
	case w == nil || w.groups == nil:
		return errors.New("the world does not come from dist.Run")
	case w.ended.Load():
		return errors.New("the world has ended, since dist.Run has returned")
	}
	return nil
}

// Tally counts collectives, and the bytes that this rank put into them.
type Tally struct{ Calls, Bytes int }

// Traffic is what a rank has sent. A collective within a group of one is not counted.
type Traffic struct {
	AllReduce, AllGather, ReduceScatter Tally
	// Checks confirm that the ranks agree, as meshes, ops, solvers and GPUs
	// are set up, and before each collective that is on a GPU or of over 4 KiB.
	Checks Tally
}

// Traffic returns the counts since the start, or since [World.ResetTraffic].
func (w *World) Traffic() Traffic {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.traffic
}

// ResetTraffic sets this rank's counts to zero.
func (w *World) ResetTraffic() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.traffic = Traffic{}
}

func (w *World) count(t *Tally, bytes int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	t.Calls, t.Bytes = t.Calls+1, t.Bytes+bytes
}
