package mpi

import (
	"bytes"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/dynlib"
)

// One thread makes every call, so MPI_THREAD_FUNNELED is enough. The higher levels have a price. With
// MPI_THREAD_MULTIPLE, Open MPI passes over a UCX that was built without threads. With MPI_THREAD_SERIALIZED,
// its releases before mid-2024 tell UCX that there is one thread, and calls from a second can corrupt data.
var jobs = make(chan func())

// serve is that thread. It lasts as long as the process.
func serve() {
	runtime.LockOSThread()
	for job := range jobs {
		job()
	}
}

func onThread(job func() error) error {
	result := make(chan error, 1)
	jobs <- func() { result <- job() }
	return <-result
}

// call calls f on MPI's thread.
//
//go:uintptrescapes
func call(f *dynlib.Func, args ...uintptr) error {
	return onThread(func() error { return callHere(f, args...) })
}

// await starts a nonblocking operation, whose last argument is a request, and
// polls it. Meanwhile the thread serves the calls of other goroutines.
func await(start *dynlib.Func, args []uintptr) error {
	state := new(struct { // on the heap, where it does not move, since the job holds it
		request uintptr
		done    int32
	})
	request := uintptr(unsafe.Pointer(&state.request))
	testArgs := []uintptr{request, uintptr(unsafe.Pointer(&state.done)), 0} // made once, so that polling allocates nothing
	return onThread(func() error {
		err := callHere(start, append(args, request)...)
		for err == nil && state.done == 0 {
			select {
			case job := <-jobs:
				job()
			default:
				err = callHere(test, testArgs...)
			}
		}
		return err
	})
}

func callHere(f *dynlib.Func, args ...uintptr) error {
	status := f.Call(args...)
	if status == 0 {
		return nil
	}
	text, length := new([512]byte), new(int32)
	errorString.Call(uintptr(status), uintptr(unsafe.Pointer(text)), uintptr(unsafe.Pointer(length)))
	return fmt.Errorf("%s: %s", f.Name, bytes.TrimRight(text[:], "\x00"))
}
