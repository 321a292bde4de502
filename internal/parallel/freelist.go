package parallel

import "sync"

// FreeList keeps items to be used again. Unlike a sync.Pool it outlasts collections, so a
// warm step never allocates; it holds as many items as were ever in use at once.
type FreeList[E any] struct {
	mu   sync.Mutex
	free []*E
}

// Get returns the item that was last put back, as it was left, or else a new one.
func (l *FreeList[E]) Get() *E {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.free) == 0 {
		return new(E)
	}
	item := l.free[len(l.free)-1]
	l.free = l.free[:len(l.free)-1]
	return item
}

// Put takes an item back.
func (l *FreeList[E]) Put(item *E) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.free = append(l.free, item)
}
