package generate

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// lora is a request's adapter, known to fit the model. The zero lora is no adapter.
type lora struct {
	layers map[string]*nn.LoRA
	rank   int // the highest
	// fingerprint is a hash of the weights, by which its copy and its pages are found. So an
	// adapter that has been trained further is another, and one that the user drops is not kept alive.
	fingerprint uint64
}

var fingerprintSeed = maphash.MakeSeed()

func weightsOf(l *nn.Linear) kernel.Buffer {
	w := l.Weight.Value()
	return value.Storage(w).As(value.TypeOf(w.Dtype()))
}

func (s *settings) inspect(a *pretrained.Adapter) (l lora, err error) {
	if a == nil {
		return l, nil
	}
	if l.layers = a.Layers(); len(l.layers) == 0 {
		return l, errors.New("the adapter is empty; make one with NewAdapter or LoadAdapter")
	}
	var hash maphash.Hash
	hash.SetSeed(fingerprintSeed)
	for _, name := range slices.Sorted(maps.Keys(l.layers)) {
		layer := l.layers[name]
		down, up := layer.Down.Weight.Value().Shape(), layer.Up.Weight.Value().Shape()
		if s.modules[name] != (decoder.Module{Name: name, In: down[1], Out: up[0]}) {
			return l, fmt.Errorf("the adapter is for another model: this one has no %s that maps %d to %d", name, down[1], up[0])
		}
		if dt := layer.Down.Weight.Value().Dtype(); dt != s.computeType {
			return l, fmt.Errorf("the adapter is for another model: it has type %v, and this one computes in %v", dt, s.computeType)
		}
		l.rank = max(l.rank, down[0])
		_, _ = hash.WriteString(name)
		_, _ = hash.Write(binary.NativeEndian.AppendUint64(nil, math.Float64bits(layer.Scale)))
		_, _ = hash.Write(kernel.Elements[byte](weightsOf(layer.Down)))
		_, _ = hash.Write(kernel.Elements[byte](weightsOf(layer.Up)))
	}
	l.fingerprint = max(hash.Sum64(), 1)
	return l, nil
}

// slot is the place of one adapter in every stack. It keeps the copy until another needs the place.
type slot struct {
	index       int
	fingerprint uint64
	users       int
	lastUse     int
}

// stack has one projection's matrices of every slot: [slots, rank, in] and [slots, rank, out], the latter scaled.
// A lower rank is padded with zeros, which come last in every sum, and so change no bit.
type stack struct {
	decoder.Module
	down, up kernel.Buffer
}

// rankStep is the multiple to which the stacks' rank is rounded up, so that they seldom have to grow.
const rankStep = 8

// adapters holds copies of the adapters in use, side by side for [github.com/fusegrad/fusegrad/ops.SegmentMatMul].
// Slot 0 is all zeros, for the requests that have none.
type adapters struct {
	modules map[string]decoder.Module
	dtype   kernel.Type
	slots   []*slot
	rank    int
	stacks  map[string]stack // of each projection that any adapter has targeted
	layout  int              // changes when the stacks move, and graphs that read them are stale
	uses    int
}

func newAdapters(s settings) *adapters {
	return &adapters{modules: s.modules, dtype: value.TypeOf(s.computeType), slots: []*slot{{}}}
}

func (a *adapters) acquire(l lora) (*slot, error) {
	at := slices.IndexFunc(a.slots, func(s *slot) bool { return s.fingerprint == l.fingerprint })
	if at < 0 {
		at = a.vacancy()
		if err := a.makeRoom(l, at); err != nil {
			return nil, fmt.Errorf("there is no room for the adapter: %w", err)
		}
		a.load(l, at)
	}
	s := a.slots[at]
	a.uses++
	s.users, s.lastUse = s.users+1, a.uses
	return s, nil
}

func (a *adapters) release(s *slot) {
	if s != nil {
		s.users--
	}
}

// vacancy is the slot that has been free for longest, or else one beyond the last.
func (a *adapters) vacancy() int {
	at, lastUse := len(a.slots), math.MaxInt
	for _, s := range a.slots[1:] {
		if s.users == 0 && s.lastUse < lastUse {
			at, lastUse = s.index, s.lastUse
		}
	}
	return at
}

// makeRoom moves the stacks to larger ones, if they lack a slot, the rank or a target.
func (a *adapters) makeRoom(l lora, at int) error {
	slots, rank := len(a.slots), max(a.rank, kernel.CeilDiv(l.rank, rankStep)*rankStep)
	if at == slots {
		slots = max(2*slots-1, 2)
	}
	names := slices.Concat(slices.Collect(maps.Keys(a.stacks)), slices.Collect(maps.Keys(l.layers)))
	slices.Sort(names)
	names = slices.Compact(names)
	if slots == len(a.slots) && rank == a.rank && len(names) == len(a.stacks) {
		return nil
	}
	stacks := map[string]stack{}
	for _, name := range names {
		m := a.modules[name]
		down, downErr := a.enlarged(a.stacks[name].down, slots, rank, m.In)
		up, upErr := a.enlarged(a.stacks[name].up, slots, rank, m.Out)
		if err := cmp.Or(downErr, upErr); err != nil {
			return err
		}
		stacks[name] = stack{m, down, up}
	}
	for len(a.slots) < slots {
		a.slots = append(a.slots, &slot{index: len(a.slots)})
	}
	a.stacks, a.rank = stacks, rank
	a.layout++
	return nil
}

func (a *adapters) enlarged(old kernel.Buffer, slots, rank, width int) (kernel.Buffer, error) {
	larger, err := kernel.AllocHost(a.dtype, slots, rank, width)
	if err != nil || !old.Present() {
		return larger, err
	}
	for i := range a.slots {
		copy(kernel.Elements[byte](larger.From(i*rank*width)), kernel.Elements[byte](a.matrix(old, i, width)))
	}
	return larger, nil
}

func (a *adapters) matrix(stacked kernel.Buffer, slot, width int) kernel.Buffer {
	return stacked.Slice(slot*a.rank*width, a.rank*width)
}

func (a *adapters) load(l lora, at int) {
	for name, s := range a.stacks {
		down, up := a.matrix(s.down, at, s.In), a.matrix(s.up, at, s.Out)
		clear(kernel.Elements[byte](down))
		clear(kernel.Elements[byte](up))
		switch layer := l.layers[name]; {
		case layer == nil:
		case a.dtype == kernel.Float64:
			copyLayer(kernel.Elements[float64](down), kernel.Elements[float64](up), layer)
		default:
			copyLayer(kernel.Elements[float32](down), kernel.Elements[float32](up), layer)
		}
	}
	a.slots[at].fingerprint = l.fingerprint
}

func copyLayer[T float32 | float64](down, up []T, layer *nn.LoRA) {
	copy(down, kernel.Elements[T](weightsOf(layer.Down)))
	shape, from := layer.Up.Weight.Value().Shape(), kernel.Elements[T](weightsOf(layer.Up))
	outputs, rank := shape[0], shape[1]
	for r := range rank {
		for i := range outputs {
			up[r*outputs+i] = T(layer.Scale) * from[i*rank+r]
		}
	}
}
