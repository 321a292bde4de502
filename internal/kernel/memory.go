package kernel

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"runtime/metrics"
	"sync"
)

// ErrTooLarge is wrapped by the error of a size that overflows or that memory cannot hold.
var ErrTooLarge = errors.New("too large")

const (
	// maxBytes is more than any machine has, and leaves room to add sizes up in an int.
	maxBytes = min(1<<48, math.MaxInt)
	// smallAllocation is a size below which the heap is not worth measuring.
	smallAllocation = 16 << 20
)

// SizeOf is the size in bytes of a tensor, or an error if that is negative or overflows.
func SizeOf(t Type, shape ...int) (int, error) {
	bytes := max(t.Size(), 1)
	for _, d := range shape {
		if d < 0 {
			return 0, fmt.Errorf("shape %v has a negative size", shape)
		}
		if d > 0 && bytes > maxBytes/d {
			return 0, fmt.Errorf("shape %v is %w for any memory", shape, ErrTooLarge)
		}
		bytes *= d
	}
	return bytes, nil
}

// hostMemory is the most that the process may use, swap included.
var hostMemory = sync.OnceValue(systemMemory)

// FitsHost returns an error if a tensor cannot be allocated beside what the process holds.
// That must be known beforehand, since Go ends a process whose allocation fails.
func FitsHost(t Type, shape ...int) error {
	bytes, err := SizeOf(t, shape...)
	if err != nil || bytes < smallAllocation {
		return err
	}
	need, limit := uint64(bytes), hostMemory()
	if need <= limit && need+heapInUse() > limit {
		runtime.GC()
	}
	if used := heapInUse(); need+used > limit {
		return fmt.Errorf("%v %v is %w for memory: it takes %d MiB, and %d of %d MiB are in use",
			t, shape, ErrTooLarge, need>>20, used>>20, limit>>20)
	}
	return nil
}

func heapInUse() uint64 {
	sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// AllocHost is NewHost for a shape that the user chose.
func AllocHost(t Type, shape ...int) (Buffer, error) {
	if err := FitsHost(t, shape...); err != nil {
		return Buffer{}, err
	}
	return allocate(t, Product(shape)), nil
}

// Recovered is the error for a panic under an op or a machine, which is a fault of ours unless NewHost raised it.
func Recovered(p any) error {
	if err, ok := p.(error); ok && errors.Is(err, ErrTooLarge) {
		return err
	}
	return fmt.Errorf("internal error: %v", p)
}
