package cuda

import (
	"errors"
	"time"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

var (
	cuEventCreate      = driverFunc("cuEventCreate")
	cuEventDestroy     = driverFunc("cuEventDestroy_v2")
	cuEventRecord      = driverFunc("cuEventRecord")
	cuEventElapsedTime = driverFunc("cuEventElapsedTime")
)

// TimeEach implements kernel.Clock.
func (d *Device) TimeEach(tasks []kernel.Task) (times []time.Duration, err error) {
	events := make([]uintptr, len(tasks)+1)
	for i := range events {
		if err := call(cuEventCreate, uintptr(unsafe.Pointer(&events[i])), 0); err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, call(cuEventDestroy, events[i])) }()
	}
	err = call(cuEventRecord, events[0], d.stream)
	for i := 0; err == nil && i < len(tasks); i++ {
		err = errors.Join(tasks[i](), call(cuEventRecord, events[i+1], d.stream))
	}
	err = errors.Join(err, d.Sync())
	times = make([]time.Duration, len(tasks))
	for i := 0; err == nil && i < len(tasks); i++ {
		times[i], err = elapsed(events[i], events[i+1])
	}
	return times, err
}

func elapsed(start, stop uintptr) (time.Duration, error) {
	var milliseconds float32
	err := call(cuEventElapsedTime, uintptr(unsafe.Pointer(&milliseconds)), start, stop)
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}

// Stopwatch is a Device that times its work by the GPU's own clock, for benchmarks.
type Stopwatch struct {
	*Device
	start, stop uintptr
	stopped     bool
	filler      kernel.Buffer
}

// NewStopwatch wraps d. Closing the stopwatch closes d.
func NewStopwatch(d *Device) (*Stopwatch, error) {
	const fillerBytes = 1 << 30
	s := &Stopwatch{Device: d}
	return s, d.Use(func() (err error) {
		s.filler, err = d.Alloc(kernel.Float32, fillerBytes/kernel.Float32.Size())
		return errors.Join(err, call(cuEventCreate, uintptr(unsafe.Pointer(&s.start)), 0), call(cuEventCreate, uintptr(unsafe.Pointer(&s.stop)), 0))
	})
}

// Time gives the time that the GPU spent on run, which must end with a Sync. A large fill goes
// first: it empties the cache, and keeps the GPU busy while the host queues the work.
func (s *Stopwatch) Time(run func() error) (time.Duration, error) {
	err := s.Use(func() error {
		return errors.Join(s.Run("", kernel.Fill{Dst: s.filler, Value: 1}), call(cuEventRecord, s.start, s.stream))
	})
	if err != nil {
		return 0, err
	}
	if err := run(); err != nil {
		return 0, err
	}
	var took time.Duration
	err = s.Use(func() (err error) {
		took, err = elapsed(s.start, s.stop)
		return err
	})
	return took, err
}

// DownloadLater implements kernel.Queue. Fetching the results is not timed.
func (s *Stopwatch) DownloadLater(host, src kernel.Buffer) error {
	return errors.Join(s.recordStop(), s.Device.DownloadLater(host, src))
}

// Sync implements kernel.Device.
func (s *Stopwatch) Sync() error {
	defer func() { s.stopped = false }()
	return errors.Join(s.recordStop(), s.Device.Sync())
}

// FreeWorkingMemory gives back what the device keeps between calls, so that Allocated shows what the next ones take.
func (s *Stopwatch) FreeWorkingMemory() error {
	return s.Use(func() (err error) {
		s.graphs.moves++
		for _, b := range []*kernel.Buffer{&s.work, &s.scratch} {
			if b.Present() {
				err = errors.Join(err, s.Free(*b))
			}
			*b = kernel.Buffer{}
		}
		return err
	})
}

func (s *Stopwatch) recordStop() error {
	if s.stopped {
		return nil
	}
	s.stopped = true
	return call(cuEventRecord, s.stop, s.stream)
}

// Close implements io.Closer.
func (s *Stopwatch) Close() error {
	err := s.Use(func() error { return errors.Join(call(cuEventDestroy, s.start), call(cuEventDestroy, s.stop)) })
	return errors.Join(err, s.Device.Close())
}
