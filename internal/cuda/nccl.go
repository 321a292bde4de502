package cuda

import (
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

var (
	ncclGetUniqueID = &dynlib.Func{Name: "ncclGetUniqueId"}
	// Unlike ncclCommInitRank, this takes the id by its address.
	ncclCommInit      = &dynlib.Func{Name: "ncclCommInitRankScalable"}
	ncclCommFinalize  = &dynlib.Func{Name: "ncclCommFinalize"}
	ncclCommDestroy   = &dynlib.Func{Name: "ncclCommDestroy"}
	ncclCommAbort     = &dynlib.Func{Name: "ncclCommAbort"}
	ncclAsyncError    = &dynlib.Func{Name: "ncclCommGetAsyncError"}
	ncclGroupStart    = &dynlib.Func{Name: "ncclGroupStart"}
	ncclGroupEnd      = &dynlib.Func{Name: "ncclGroupEnd"}
	ncclAllReduce     = &dynlib.Func{Name: "ncclAllReduce"}
	ncclAllGather     = &dynlib.Func{Name: "ncclAllGather"}
	ncclReduceScatter = &dynlib.Func{Name: "ncclReduceScatter"}

	ncclFuncs = []*dynlib.Func{
		ncclGetUniqueID, ncclCommInit, ncclCommFinalize, ncclCommDestroy, ncclCommAbort, ncclAsyncError,
		ncclGroupStart, ncclGroupEnd, ncclAllReduce, ncclAllGather, ncclReduceScatter,
	}
)

// Constants of nccl.h.
const (
	ncclSum, ncclMax = 0, 2
	ncclByte         = 1
	ncclRemoteError  = 6
	ncclInProgress   = 7
)

var ncclTypes = map[kernel.Type]uintptr{kernel.Float32: 7, kernel.Float64: 8}

var loadNCCL = sync.OnceValue(func() error {
	failures := []error{fmt.Errorf("NCCL 2.23 or later was not found; install it, or set %s to the path of libnccl.so", ncclLibrary.variable)}
	for _, path := range ncclLibrary.candidates() {
		lib, err := dynlib.Open(path)
		if err == nil {
			err = lib.Bind(ncclFuncs...)
		}
		if err == nil {
			return nil
		}
		if filepath.IsAbs(path) {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
})

func ncclError(function string, status int) error {
	switch status {
	case 0:
		return nil
	case ncclRemoteError:
		return fmt.Errorf("%s: another rank has died, or the network has failed (NCCL status %d); NCCL_DEBUG=WARN tells more", function, status)
	default:
		return fmt.Errorf("%s: NCCL status %d; NCCL_DEBUG=WARN tells more", function, status)
	}
}

//go:uintptrescapes
func ncclCall(f *dynlib.Func, args ...uintptr) error { return ncclError(f.Name, f.Call(args...)) }

var _ kernel.Linker = (*Device)(nil)

// Identity implements kernel.Linker.
func (d *Device) Identity() [16]byte { return d.uuid }

// CanLink implements kernel.Linker.
func (*Device) CanLink() error { return loadNCCL() }

// NewLinkID implements kernel.Linker.
func (*Device) NewLinkID() (id kernel.LinkID, err error) {
	err = ncclCall(ncclGetUniqueID, uintptr(unsafe.Pointer(&id)))
	return id, err
}

// Join implements kernel.Linker. The link lasts until the device is closed.
func (d *Device) Join(id kernel.LinkID, rank, size int) (kernel.Link, error) {
	l := &link{device: d}
	if err := ncclCall(ncclCommInit, uintptr(unsafe.Pointer(&l.comm)), uintptr(size), uintptr(rank), 1, uintptr(unsafe.Pointer(&id)), 0); err != nil {
		return nil, err
	}
	d.links.add(l.comm)
	return l, nil
}

// LinkErr implements kernel.Linker.
func (d *Device) LinkErr() error { return d.links.poll() }

// link is an NCCL communicator, whose work is queued on the device's stream.
type link struct {
	device *Device
	comm   uintptr
}

// enqueue calls a collective, whose last arguments are the communicator and the stream.
func (l *link) enqueue(f *dynlib.Func, args ...uintptr) error {
	all := &l.device.links
	err := all.poll() // after a failure, the communicator may be gone
	if err == nil {
		all.pending = true
		err = ncclCall(f, append(args, l.comm, l.device.stream)...)
	}
	if err != nil {
		return all.abort(err)
	}
	return nil
}

func (l *link) AllReduce(b kernel.Buffer, takeMax bool) error {
	op := uintptr(ncclSum)
	if takeMax {
		op = ncclMax
	}
	return l.enqueue(ncclAllReduce, uintptr(b.Device), uintptr(b.Device), uintptr(b.Len), ncclTypes[b.Type], op)
}

func (l *link) AllGather(all, mine kernel.Buffer) error {
	return l.enqueue(ncclAllGather, uintptr(mine.Device), uintptr(all.Device), uintptr(mine.Bytes()), ncclByte)
}

func (l *link) ReduceScatter(all, mine kernel.Buffer) error {
	return l.enqueue(ncclReduceScatter, uintptr(all.Device), uintptr(mine.Device), uintptr(mine.Len), ncclTypes[mine.Type], ncclSum)
}
