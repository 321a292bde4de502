package param

import (
	"iter"
	"sync"
	"unsafe"
	"weak"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Key knows weights by their memory, which is the same in every graph that shares them, and while a device mirrors them.
type Key struct {
	memory unsafe.Pointer // which keeps other weights from getting that address
	kind   kernel.Type
	length int
}

// KeyOf returns the key of some weights.
func KeyOf(weights gorgonia.Value) Key {
	key := Key{value.Address(weights), value.TypeOf(weights.Dtype()), kernel.Product(weights.Shape())}
	if r, onDevice := weights.(*value.Resident); onDevice {
		key.memory = value.Address(r.Home)
		if key.memory == nil {
			key.memory = unsafe.Pointer(r)
		}
	}
	return key
}

// Is reports whether p and q are one parameter: the same weights, or one node before and after a gorgonia.Let.
func (p Param) Is(q Param) bool {
	return p.Key == q.Key || p.Node != nil && p.Node == q.Node && p.kind == q.kind && p.length == q.length
}

// Table holds a solver's state for each parameter, as Param.Is tells them apart. The zero Table is empty.
type Table[T any] struct {
	byKey  map[Key]*row[T]
	byNode map[weak.Pointer[gorgonia.Node]]*row[T]
}

type row[T any] struct {
	key   Key
	node  weak.Pointer[gorgonia.Node] // the last that it came with
	state T
}

// Find returns the state of p, or nil if it has none.
func (t *Table[T]) Find(p Param) *T {
	r := t.byKey[p.Key]
	if r == nil && p.Node != nil {
		r = t.byNode[weak.Make(p.Node)]
	}
	if r == nil || r.key.kind != p.kind || r.key.length != p.length {
		return nil
	}
	if r.key != p.Key || p.Node != nil && r.node.Value() != p.Node {
		t.enter(r, p)
	}
	return &r.state
}

// At is Find, but gives p a zero state if it has none.
func (t *Table[T]) At(p Param) *T {
	if state := t.Find(p); state != nil {
		return state
	}
	if t.byKey == nil {
		t.byKey, t.byNode = map[Key]*row[T]{}, map[weak.Pointer[gorgonia.Node]]*row[T]{}
	}
	r := new(row[T])
	t.enter(r, p)
	return &r.state
}

func (t *Table[T]) enter(r *row[T], p Param) {
	delete(t.byKey, r.key)
	if t.byNode[r.node] == r {
		delete(t.byNode, r.node)
	}
	r.key, r.node = p.Key, weak.Make(p.Node)
	t.byKey[r.key], t.byNode[r.node] = r, r
}

// All lists the states, in no order.
func (t *Table[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for _, r := range t.byKey {
			if !yield(&r.state) {
				return
			}
		}
	}
}

// loads counts by address. It cannot be notes, since weights may be a mapped file, to which there is no weak pointer.
// A count that outlives its weights is harmless: only its changes matter.
var loads struct {
	sync.Mutex
	counts map[uintptr]int
}

// NoteLoad records that a checkpoint has replaced some weights.
func NoteLoad(weights Key) {
	loads.Lock()
	defer loads.Unlock()
	if loads.counts == nil {
		loads.counts = map[uintptr]int{}
	}
	loads.counts[uintptr(weights.memory)]++
}

// Loads is a count that rises whenever a checkpoint replaces the weights of any of params.
func Loads(params []Param) (n int) {
	loads.Lock()
	defer loads.Unlock()
	for _, p := range params {
		n += loads.counts[uintptr(p.memory)]
	}
	return n
}

var owners notes[uintptr] // by node, the address of the weights that it was made for

// NoteOwner records that n was made for a layer's weights.
func NoteOwner(n *gorgonia.Node, weights Key) { owners.set(unsafe.Pointer(n), uintptr(weights.memory)) }

// HasOtherOwner reports whether n was made for a layer's weights, other than these.
func HasOtherOwner(n *gorgonia.Node, weights Key) bool {
	owner := owners.get(unsafe.Pointer(n))
	return owner != 0 && owner != uintptr(weights.memory)
}
