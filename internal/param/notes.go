package param

import (
	"runtime"
	"sync"
	"unsafe"
	"weak"
)

// notes attach values to objects on Go's heap, without keeping those alive.
type notes[T any] struct {
	all sync.Map // from an address to a *note[T]
}

type note[T any] struct {
	// The address may be in use again before the cleanup has run.
	object weak.Pointer[byte]
	value  T
}

// get returns the zero value for memory with no note, which need not be Go's.
func (n *notes[T]) get(object unsafe.Pointer) (value T) {
	if found, ok := n.all.Load(uintptr(object)); ok && found.(*note[T]).object.Value() == (*byte)(object) {
		return found.(*note[T]).value
	}
	return value
}

func (n *notes[T]) set(object unsafe.Pointer, value T) {
	added := &note[T]{weak.Make((*byte)(object)), value}
	if old, ok := n.all.Swap(uintptr(object), added); ok && old.(*note[T]).object == added.object {
		return
	}
	runtime.AddCleanup((*byte)(object), func(address uintptr) {
		if found, ok := n.all.Load(address); ok && found.(*note[T]).object.Value() == nil {
			n.all.CompareAndDelete(address, found)
		}
	}, uintptr(object))
}
