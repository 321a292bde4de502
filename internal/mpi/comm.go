package mpi

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Comm is a communicator. It is a kernel.Link for host buffers.
type Comm struct {
	Rank, Size int
	handle     uintptr
	blocking   bool
}

var reducible = map[kernel.Type]*uintptr{kernel.Float32: typeFloat, kernel.Float64: typeDouble}

func describe(handle uintptr) (Comm, error) {
	var rank, size int32
	err := errors.Join(call(commRank, handle, uintptr(unsafe.Pointer(&rank))), call(commSize, handle, uintptr(unsafe.Pointer(&size))))
	return Comm{Rank: int(rank), Size: int(size), handle: handle}, err
}

// Blocking returns c with MPI's blocking collectives, whose algorithms for long messages are better. They keep
// every other goroutine out of MPI, so all the processes must be known to be making the same call.
func (c Comm) Blocking() Comm {
	c.blocking = true
	return c
}

//go:uintptrescapes
func (c Comm) run(op collective, args ...uintptr) error {
	if c.blocking {
		return call(op.blocking, args...)
	}
	return await(op.start, args)
}

// Split returns the processes of this one's colour, in the order of their keys. It blocks: see [Comm.Blocking].
func (c Comm) Split(colour, key int) (Comm, error) {
	var handle uintptr
	if err := call(commSplit, c.handle, uintptr(colour), uintptr(key), uintptr(unsafe.Pointer(&handle))); err != nil {
		return Comm{}, err
	}
	return describe(handle)
}

// AllReduce implements kernel.Link.
func (c Comm) AllReduce(b kernel.Buffer, takeMax bool) error {
	const most = 1 << 28 // counts have 32 bits
	op := opSum
	if takeMax {
		op = opMax
	}
	for start := 0; start < b.Len; start += most {
		part := b.Slice(start, min(most, b.Len-start))
		if err := c.run(allReduce, inPlace, uintptr(part.Host), uintptr(part.Len), *reducible[b.Type], *op, c.handle); err != nil {
			return err
		}
	}
	return nil
}

func checkShard(mine kernel.Buffer) error {
	if mine.Bytes() > math.MaxInt32 {
		return fmt.Errorf("a shard has %d bytes; MPI takes at most %d", mine.Bytes(), math.MaxInt32)
	}
	return nil
}

// AllGather implements kernel.Link.
func (c Comm) AllGather(all, mine kernel.Buffer) error {
	if err := checkShard(mine); err != nil {
		return err
	}
	return c.run(allGather, inPlace, 0, *typeByte, uintptr(all.Host), uintptr(mine.Bytes()), *typeByte, c.handle)
}

// ReduceScatter implements kernel.Link.
func (c Comm) ReduceScatter(all, mine kernel.Buffer) error {
	err := checkShard(mine)
	if err == nil {
		err = c.run(reduceScatter, inPlace, uintptr(all.Host), uintptr(mine.Len), *reducible[mine.Type], *opSum, c.handle)
	}
	if err == nil { // MPI leaves the result at the start
		copy(kernel.Elements[byte](mine), kernel.Elements[byte](all))
	}
	return err
}

// Send sends a short message, without waiting for it to be received.
func (c Comm) Send(to int, message kernel.Buffer) error {
	return call(send, uintptr(message.Host), uintptr(message.Bytes()), *typeByte, uintptr(to), 0, c.handle)
}

// TryReceive takes a message if one has come.
func (c Comm) TryReceive(message kernel.Buffer) (received bool, err error) {
	var found int32
	if err := call(probe, anySource, 0, c.handle, uintptr(unsafe.Pointer(&found)), 0); err != nil || found == 0 {
		return false, err
	}
	return true, call(receive, uintptr(message.Host), uintptr(message.Bytes()), *typeByte, anySource, 0, c.handle, 0)
}
