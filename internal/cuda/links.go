package cuda

import (
	"cmp"
	"errors"
	"runtime"
	"sync"
	"time"
	"unsafe"
)

// links are a device's NCCL communicators. They share its stream, so they fail and end together.
// All methods but poll are called inside Device.Use.
type links struct {
	pending   bool // a collective may still be running
	queryArgs [1]uintptr

	mu      sync.Mutex
	comms   []uintptr
	failure error // the first; it stays, since an aborted collective leaves wrong numbers behind

	// A call's arguments and result, which lie here so that polling allocates nothing.
	pollArgs [2]uintptr
	status   int32
}

func (l *links) add(comm uintptr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.comms = append(l.comms, comm)
}

// take hands the communicators over to be ended, so that poll no longer touches them.
func (l *links) take(failure error) (comms []uintptr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	comms, l.comms = l.comms, nil
	l.failure = cmp.Or(l.failure, failure)
	return comms
}

// poll asks for the errors that NCCL reports in no other way. A collective that has met one never ends.
func (l *links) poll() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := 0; i < len(l.comms) && l.failure == nil; i++ {
		l.pollArgs = [2]uintptr{l.comms[i], uintptr(unsafe.Pointer(&l.status))}
		l.failure = ncclCall(ncclAsyncError, l.pollArgs[:]...)
		if l.failure == nil && l.status != ncclInProgress {
			l.failure = ncclError("a collective failed", int(l.status))
		}
	}
	return l.failure
}

// await waits for the stream if a collective is on it, and aborts as soon as one fails.
// It comes before a call of the driver that would wait for the stream blindly.
func (l *links) await(stream uintptr) error {
	l.queryArgs[0] = stream
	for {
		// Polling follows the last query too: a collective can end by failing.
		if err := l.poll(); err != nil {
			return l.abort(err)
		}
		if !l.pending {
			return nil
		}
		switch status := cuStreamQuery.Call(l.queryArgs[:]...); status {
		case 0:
			l.pending = false
		case statusNotReady:
		default:
			return l.abort(driverError{cuStreamQuery.Name, status})
		}
	}
}

// abort ends the communicators without their peers, and returns cause. It does so in one group, which
// tells all their kernels to stop before it waits for any: one may be queued behind another's.
func (l *links) abort(cause error) error {
	comms := l.take(cause)
	if len(comms) == 0 {
		return cause
	}
	errs := []error{cause, ncclCall(ncclGroupStart)}
	for _, comm := range comms {
		errs = append(errs, ncclCall(ncclCommAbort, comm))
	}
	return errors.Join(append(errs, ncclCall(ncclGroupEnd))...)
}

// closePatience is how long close waits for the peers.
var closePatience = 5 * time.Second

// close finalizes and destroys the idle communicators, and then calls release. NCCL may wait in either
// for the peers to do the same. They may be busy for long, or waiting for a rank that is on its way to
// report an error. So after a while close returns, and leaves the rest to go on in the background.
func (l *links) close(context uintptr, release func() error) error {
	comms := l.take(nil)
	if len(comms) == 0 {
		return release()
	}
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		errs := []error{call(cuContextSetCurrent, context)}
		for _, comm := range comms {
			if err := ncclCall(ncclCommFinalize, comm); err != nil {
				errs = append(errs, err, ncclCall(ncclCommAbort, comm))
				continue
			}
			errs = append(errs, ncclCall(ncclCommDestroy, comm))
		}
		done <- errors.Join(append(errs, release())...)
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(closePatience):
		return nil
	}
}
