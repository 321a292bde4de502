package cuda

import (
	"errors"
	"log/slog"
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

var (
	cuStreamBeginCapture = driverFunc("cuStreamBeginCapture_v2")
	cuStreamEndCapture   = driverFunc("cuStreamEndCapture")
	cuGraphInstantiate   = driverFunc("cuGraphInstantiateWithFlags")
	cuGraphDestroy       = driverFunc("cuGraphDestroy")
	cuGraphLaunch        = driverFunc("cuGraphLaunch")
	cuGraphExecDestroy   = driverFunc("cuGraphExecDestroy")
)

// captureThreadLocal leaves other threads, which may drive other GPUs, free to allocate. It is a constant of cuda.h.
const captureThreadLocal = 1

var errNotCapturable = errors.New("the work allocates, copies or waits, which a CUDA graph cannot hold")

// graphs is a device's part in capturing CUDA graphs.
type graphs struct {
	// Devices on one GPU share a context. While one captures, the others can neither make a plain copy
	// nor wait for the context. So Use holds this lock for reading, and a capture for writing.
	contextLock *sync.RWMutex
	capturing   bool
	moves       int // counts the times that a workspace has moved, which graphs hold the address of
	launches    int
	warning     sync.Once
}

var contextLocks sync.Map // by the index of the GPU

func (g *graphs) open(index int) {
	lock, _ := contextLocks.LoadOrStore(index, new(sync.RWMutex))
	g.contextLock = lock.(*sync.RWMutex)
}

// alone runs f, unless another device is using the context. It is called inside Use.
func (g *graphs) alone(f func()) {
	g.contextLock.RUnlock()
	defer g.contextLock.RLock()
	if g.contextLock.TryLock() {
		defer g.contextLock.Unlock()
		f()
	}
}

// GraphLaunches counts the CUDA graphs that have been launched.
func (d *Device) GraphLaunches() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.graphs.launches
}

// choices is all but the call that the choice of a kernel depends on.
type choices struct {
	limits
	refusesTMA bool
}

// replay runs its work once as it is, which loads the kernels and grows the workspaces. Then it captures a graph.
type replay struct {
	d    *Device
	work kernel.Task

	choices       choices
	warm, refused bool

	executable   uintptr // or 0
	moves        int     // of the device's workspaces, at the capture
	forgetChecks func()
}

// NewReplay implements kernel.Queue.
func (d *Device) NewReplay(work kernel.Task) kernel.Replay { return &replay{d: d, work: work} }

// Run implements kernel.Replay.
func (r *replay) Run() error {
	d := r.d
	now := choices{d.limits, d.pretendedRefusal != nil}
	if now != r.choices {
		r.choices, r.warm = now, false
	}
	if !r.warm || r.moves != d.graphs.moves {
		if err := r.Close(); err != nil {
			return err
		}
	}
	if r.executable == 0 && r.warm && !r.refused {
		d.graphs.alone(r.capture)
	}
	if r.executable != 0 {
		d.graphs.launches++
		return call(cuGraphLaunch, r.executable, d.stream)
	}
	err := r.work()
	r.warm = err == nil
	return err
}

// capture launches nothing, so if it fails the work can still run as it is.
func (r *replay) capture() {
	var err error
	r.moves = r.d.graphs.moves
	r.forgetChecks = r.d.faults.capture(func() { r.executable, err = r.d.instantiate(r.work) })
	if err == nil {
		return
	}
	r.forgetChecks()
	r.executable, r.refused = 0, true
	r.d.graphs.warning.Do(func() {
		slog.Warn("fusegrad: a CUDA graph could not be captured, so its kernels are launched one by one", slog.Any("reason", err))
	})
}

func (d *Device) instantiate(work kernel.Task) (executable uintptr, err error) {
	var graph uintptr
	err = d.captureInto(&graph, work)
	if err == nil {
		err = call(cuGraphInstantiate, uintptr(unsafe.Pointer(&executable)), graph, 0)
	}
	if graph != 0 {
		_ = call(cuGraphDestroy, graph) // the executable does not need it, and is good all the same
	}
	return executable, err
}

func (d *Device) captureInto(graph *uintptr, work kernel.Task) (err error) {
	if err := call(cuStreamBeginCapture, d.stream, captureThreadLocal); err != nil {
		return err
	}
	d.graphs.capturing = true
	defer func() { // even after a panic, since the stream is of no use until the capture has ended
		d.graphs.capturing = false
		err = errors.Join(err, call(cuStreamEndCapture, d.stream, uintptr(unsafe.Pointer(graph))))
	}()
	return work()
}

// Close implements kernel.Replay. No launch may have a fault that is still to be reported.
func (r *replay) Close() error {
	if r.executable == 0 {
		return nil
	}
	executable := r.executable
	r.executable = 0
	r.forgetChecks()
	return call(cuGraphExecDestroy, executable)
}
