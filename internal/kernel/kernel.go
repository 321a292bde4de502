// Package kernel is the contract between ops and back ends. An op describes one
// piece of work as a Call over Buffers, and a Backend carries it out. Nothing
// here knows about Gorgonia or about any one device.
package kernel

import (
	"errors"
	"fmt"
	"time"
)

// Call is a plain description of one piece of work.
type Call interface{ dataType() Type }

// DataType is the element type of the tensor that c works on, by which a back
// end picks its kernels.
func DataType(c Call) Type { return c.dataType() }

// Backend carries out calls. op names the graph op in errors.
type Backend interface {
	Run(op string, c Call) error
}

// Executor is a back end that a Procedure can work in.
type Executor interface {
	Backend
	// WithScratch lends memory with stale contents, which is kept for the next time.
	WithScratch(bytes int, use func(Buffer) error) error
	Upload(dst, host Buffer) error
	Download(host, src Buffer) error
}

// Procedure is work that is made of other calls, and that depends on its data.
type Procedure struct {
	Run func(w Executor, op string) error
	// Products, if set, has as much arithmetic as Run. It is only for counting that.
	Products Call
	// NewPlanner, if set, gives the work of Run in a form that a machine can prepare and replay.
	NewPlanner func() Planner
}

// Planner is work whose calls depend on a little data that the host must see, such as which rows are ignored.
// Each run calls the methods in order, but may replay the calls of an earlier Run in place of a new one.
type Planner interface {
	// Plan looks at the data. Runs with the same variant and the same scratch memory make the same calls.
	Plan(w Executor) (variant, scratchBytes int, err error)
	// Load uploads what else the calls need to know of the data.
	Load(w Executor, scratch Buffer) error
	// Run makes the calls, none of which is a Procedure.
	Run(b Backend, op string, scratch Buffer) error
}

func (Procedure) dataType() Type { return 0 }

// EachRun is a call that is made anew whenever it runs.
func EachRun(call func() Call) Call {
	return Procedure{Run: func(w Executor, op string) error { return w.Run(op, call()) }}
}

// WithScratch is a call that has working memory. It must not borrow any more.
func WithScratch(bytes int, call func(scratch Buffer) Call) Call {
	return Procedure{Run: func(w Executor, op string) error {
		return w.WithScratch(bytes, func(scratch Buffer) error { return w.Run(op, call(scratch)) })
	}}
}

// Upload is Executor.Upload as a call.
func Upload(dst, host Buffer) Call {
	return Procedure{Run: func(w Executor, _ string) error { return w.Upload(dst, host) }}
}

// Download is Executor.Download as a call.
func Download(host, src Buffer) Call {
	return Procedure{Run: func(w Executor, _ string) error { return w.Download(host, src) }}
}

// Device is a back end with memory of its own. Run, Upload and Free are ordered
// with one another and may finish later; their faults then surface in Sync.
type Device interface {
	Backend
	// Use runs f with the device to itself. Every other method is called inside it.
	Use(f func() error) error
	Alloc(t Type, n int) (Buffer, error)
	Free(b Buffer) error
	// Upload has finished with host when it returns, and Download has filled it.
	Upload(dst, host Buffer) error
	Download(host, src Buffer) error
	Sync() error
}

// Clock is a device that works apart from the host, and so must keep its own time.
type Clock interface {
	// TimeEach runs tasks in order, waits for them, and gives what each took on the device.
	TimeEach(tasks []Task) ([]time.Duration, error)
}

// Queue is a device that the host need not wait for between calls.
type Queue interface {
	// NewReplay returns work in a form that is cheap to repeat. Each time, work must make the same calls, and
	// nothing but calls that are no Procedure.
	NewReplay(work Task) Replay
	// DownloadLater is Download, but host is filled by the next Sync, if that succeeds.
	DownloadLater(host, src Buffer) error
	// SetHostCopies lets Download serve some buffers without a wait, until it is called again.
	SetHostCopies(copies []HostCopy)
}

// Replay is work that a device may record, and then launch as one.
type Replay interface {
	Run() error
	Close() error
}

// HostCopy is a buffer on a device, and host memory with the same contents.
type HostCopy struct{ Of, Host Buffer }

// ErrClosed is the error of using a device after it is closed.
var ErrClosed = errors.New("the device is closed")

// Unsupported is the error of a back end that has no kernel for c.
func Unsupported(c Call) error {
	return fmt.Errorf("%w: no kernel for %T", errors.ErrUnsupported, c)
}

// IndexError reports a label or an id that selects nothing.
type IndexError struct {
	Noun         string
	Value        int64
	Row, Choices int
}

func (e IndexError) Error() string {
	return fmt.Sprintf("%s %d in row %d is outside [0, %d)", e.Noun, e.Value, e.Row, e.Choices)
}
