package ops_test

import (
	"errors"
	"testing"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
)

// simulatedQueue is a simulator that treats work as a GPU does: a replay repeats
// the calls of its second run, whatever the machine has done since.
type simulatedQueue struct {
	*simulator
	scratch    kernel.Buffer
	recording  *[]kernel.Call
	hostCopies []kernel.HostCopy
	arriving   [][2]kernel.Buffer
	fault      error

	waits, casts, replayed, open int
}

func newSimulatedQueue() *simulatedQueue { return &simulatedQueue{simulator: newSimulator()} }

func (r *simulatedQueue) Run(op string, call kernel.Call) error {
	switch c := call.(type) {
	case kernel.Sequence:
		return c.RunOn(r, op)
	case kernel.Procedure:
		if r.recording != nil {
			return errors.New("a procedure cannot be recorded")
		}
		return c.Run(r, op)
	case *kernel.AdamWStep:
		if r.fault != nil {
			return nil //nolint:nilerr // as on a GPU, the step is called off and Sync reports why
		}
	}
	if r.recording != nil {
		*r.recording = append(*r.recording, call)
		return nil
	}
	if _, ok := call.(kernel.Cast); ok {
		r.casts++
	}
	err := r.simulator.Run(op, call)
	if errors.As(err, new(kernel.IndexError)) {
		r.fault, err = err, nil
	}
	return err
}

func (r *simulatedQueue) WithScratch(bytes int, use func(kernel.Buffer) error) error {
	if r.scratch.Len < bytes {
		r.scratch = kernel.NewHost(kernel.Uint8, bytes)
	}
	poison(r.scratch)
	return use(r.scratch.Slice(0, bytes))
}

func (r *simulatedQueue) SetHostCopies(copies []kernel.HostCopy) { r.hostCopies = copies }

func (r *simulatedQueue) Download(host, src kernel.Buffer) error {
	for _, c := range r.hostCopies {
		if c.Of == src {
			return r.simulator.Download(host, c.Host)
		}
	}
	r.waits++
	return r.simulator.Download(host, src)
}

func (r *simulatedQueue) DownloadLater(host, src kernel.Buffer) error {
	r.arriving = append(r.arriving, [2]kernel.Buffer{host, src})
	return nil
}

func (r *simulatedQueue) Sync() error {
	err := r.fault
	for _, a := range r.arriving {
		err = errors.Join(err, r.simulator.Download(a[0], a[1]))
	}
	r.waits, r.arriving, r.fault = r.waits+1, nil, nil
	return err
}

func (r *simulatedQueue) NewReplay(work kernel.Task) kernel.Replay {
	r.open++
	return &recording{device: r, work: work}
}

type recording struct {
	device *simulatedQueue
	work   kernel.Task
	runs   int
	calls  []kernel.Call
}

func (r *recording) Run() error {
	r.runs++
	if r.runs == 1 {
		return r.work()
	}
	if r.runs == 2 {
		r.device.recording = &r.calls
		err := r.work()
		r.device.recording = nil
		if err != nil {
			return err
		}
	}
	r.device.replayed++
	return kernel.Sequence(r.calls).RunOn(r.device, "")
}

func (r *recording) Close() error {
	r.device.open--
	return nil
}

// onEachQueue runs a test on the devices that replay. replayed counts their replays so far.
func onEachQueue(t *testing.T, test func(t *testing.T, d *machine.Device, replayed func() int)) {
	t.Helper()
	t.Run("simulated-queue", func(t *testing.T) {
		r := newSimulatedQueue()
		test(t, machine.NewDevice(r), func() int { return r.replayed })
	})
	t.Run(onGPU.name, func(t *testing.T) {
		d := rawGPU(t)
		test(t, d, get(internalGPU()).GraphLaunches)
	})
}
