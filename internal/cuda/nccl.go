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
	ncclCommAbort     = &dynlib.Func{Name: "ncclCommAbort"}
	ncclAllReduce     = &dynlib.Func{Name: "ncclAllReduce"}
	ncclAllGather     = &dynlib.Func{Name: "ncclAllGather"}
	ncclReduceScatter = &dynlib.Func{Name: "ncclReduceScatter"}
)

// Constants of nccl.h.
const (
	ncclSum, ncclMax = 0, 2
	ncclByte         = 1
)

var ncclTypes = map[kernel.Type]uintptr{kernel.Float32: 7, kernel.Float64: 8}

var loadNCCL = sync.OnceValue(func() error {
	failures := []error{fmt.Errorf("NCCL 2.23 or later was not found; install it, or set %s to the path of libnccl.so", ncclLibrary.variable)}
	for _, path := range ncclLibrary.candidates() {
		lib, err := dynlib.Open(path)
		if err == nil {
			err = lib.Bind(ncclGetUniqueID, ncclCommInit, ncclCommAbort, ncclAllReduce, ncclAllGather, ncclReduceScatter)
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

//go:uintptrescapes
func ncclCall(f *dynlib.Func, args ...uintptr) error {
	if status := f.Call(args...); status != 0 {
		return fmt.Errorf("%s: NCCL status %d; NCCL_DEBUG=WARN tells more", f.Name, status)
	}
	return nil
}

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
	l := &link{stream: d.stream}
	if err := ncclCall(ncclCommInit, uintptr(unsafe.Pointer(&l.comm)), uintptr(size), uintptr(rank), 1, uintptr(unsafe.Pointer(&id)), 0); err != nil {
		return nil, err
	}
	d.links = append(d.links, l)
	return l, nil
}

// link is an NCCL communicator, whose work is queued on the device's stream.
type link struct{ comm, stream uintptr }

// close waits for no other process, since one that has failed may be the only one to close.
func (l *link) close() error { return ncclCall(ncclCommAbort, l.comm) }

func (l *link) AllReduce(b kernel.Buffer, takeMax bool) error {
	op := uintptr(ncclSum)
	if takeMax {
		op = ncclMax
	}
	return ncclCall(ncclAllReduce, uintptr(b.Device), uintptr(b.Device), uintptr(b.Len), ncclTypes[b.Type], op, l.comm, l.stream)
}

func (l *link) AllGather(all, mine kernel.Buffer) error {
	return ncclCall(ncclAllGather, uintptr(mine.Device), uintptr(all.Device), uintptr(mine.Bytes()), ncclByte, l.comm, l.stream)
}

func (l *link) ReduceScatter(all, mine kernel.Buffer) error {
	return ncclCall(ncclReduceScatter, uintptr(all.Device), uintptr(mine.Device), uintptr(mine.Len), ncclTypes[mine.Type], ncclSum, l.comm, l.stream)
}
