package cuda

import (
	"fmt"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// faults lets kernels report a bad index without a copy or a wait of its own:
// they write to a record in pinned host memory, which Sync looks at.
type faults struct {
	record *fault
	checks []indexCheck // since the last Sync, numbered from 1
	// The kernels of a graph keep their numbers from launch to launch. These count down from −1, and are never reused.
	captured     map[int64]indexCheck
	lastCaptured int64
	capturing    bool
}

type indexCheck struct {
	op       string
	describe func(row, value int64) error
}

func (f *faults) open() error {
	f.captured = map[int64]indexCheck{}
	err := call(cuMemHostAlloc, uintptr(unsafe.Pointer(&f.record)), unsafe.Sizeof(fault{}), hostAllocDeviceMap)
	if err == nil {
		*f.record = fault{}
	}
	return err
}

func (f *faults) close() error { return call(cuMemFreeHost, uintptr(unsafe.Pointer(f.record))) }

func (f *faults) expectIndex(op, noun string, choices int) (record uint64, call int64) {
	return f.address(), f.expect(op, func(row, value int64) error {
		return kernel.IndexError{Noun: noun, Value: value, Row: int(row), Choices: choices}
	})
}

func (f *faults) address() uint64 { return uint64(uintptr(unsafe.Pointer(f.record))) }

// expect returns the number under which a kernel reports the fault.
func (f *faults) expect(op string, describe func(row, value int64) error) int64 {
	if f.capturing {
		f.lastCaptured--
		f.captured[f.lastCaptured] = indexCheck{op, describe}
		return f.lastCaptured
	}
	f.checks = append(f.checks, indexCheck{op, describe})
	return int64(len(f.checks))
}

// capture gives lasting numbers to the checks that work makes, until forget is called.
func (f *faults) capture(work func()) (forget func()) {
	before := f.lastCaptured
	f.capturing = true
	defer func() { f.capturing = false }()
	work()
	last := f.lastCaptured
	return func() {
		for number := last; number < before; number++ {
			delete(f.captured, number)
		}
	}
}

func (f *faults) take() error {
	found, checks := *f.record, f.checks
	*f.record, f.checks = fault{}, f.checks[:0]
	if found.call == 0 {
		return nil
	}
	c := f.captured[found.call]
	if found.call > 0 {
		c = checks[found.call-1]
	}
	return fmt.Errorf("%s: %w", c.op, c.describe(found.row, found.value))
}
