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
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// lora is a request's adapter, known to fit the model. The zero lora is no adapter.
type lora struct {
	layers map[string]loraLayer
	rank   int // the highest
	// fingerprint is a hash of the weights, by which its copy and its pages are found. So an
	// adapter that has been trained further is another, and one that the user drops is not kept alive.
	fingerprint uint64
}

// loraLayer has the host's weights of one projection's adapter: [rank, in] and [out, rank].
type loraLayer struct {
	down, up kernel.Buffer
	rank     int
	scale    float64
}

var fingerprintSeed = maphash.MakeSeed()

// unloaded is the fingerprint of a slot with no whole adapter in it. That of no adapter is 0.
const unloaded = 1

// weightsOf gives the weights as they now are, even if a GPU is training them.
func weightsOf(l *nn.Linear) (kernel.Buffer, error) {
	w, err := l.Weight.Fetch()
	if err != nil {
		return kernel.Buffer{}, err
	}
	return value.Storage(w).As(value.TypeOf(w.Dtype())), nil
}

func (s *settings) inspect(a *pretrained.Adapter) (l lora, err error) {
	if a == nil {
		return l, nil
	}
	layers := a.Layers()
	if len(layers) == 0 {
		return l, errors.New("the adapter is empty; make one with NewAdapter or LoadAdapter")
	}
	l.layers = map[string]loraLayer{}
	var hash maphash.Hash
	hash.SetSeed(fingerprintSeed)
	for _, name := range slices.Sorted(maps.Keys(layers)) {
		layer, err := s.inspectLayer(name, layers[name])
		if err != nil {
			return l, err
		}
		l.layers[name], l.rank = layer, max(l.rank, layer.rank)
		_, _ = hash.WriteString(name)
		_, _ = hash.Write(binary.NativeEndian.AppendUint64(nil, math.Float64bits(layer.scale)))
		_, _ = hash.Write(kernel.Elements[byte](layer.down))
		_, _ = hash.Write(kernel.Elements[byte](layer.up))
	}
	l.fingerprint = max(hash.Sum64(), unloaded+1)
	return l, nil
}

func (s *settings) inspectLayer(name string, layer *nn.LoRA) (loraLayer, error) {
	downShape, upShape := layer.Down.Weight.Value().Shape(), layer.Up.Weight.Value().Shape()
	if s.modules[name] != (decoder.Module{Name: name, In: downShape[1], Out: upShape[0]}) {
		return loraLayer{}, fmt.Errorf("the adapter is for another model: this one has no %s that maps %d to %d", name, downShape[1], upShape[0])
	}
	if dt, want := layer.Down.Weight.Value().Dtype(), value.Compute(s.computeType); dt != want {
		return loraLayer{}, fmt.Errorf("the adapter is for another model: it has type %v, and this one's have %v", dt, want)
	}
	down, downErr := weightsOf(layer.Down)
	up, upErr := weightsOf(layer.Up)
	return loraLayer{down, up, downShape[0], layer.Scale}, cmp.Or(downErr, upErr)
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

// adapters holds copies of the adapters in use, side by side on the device.
// Slot 0 is all zeros, for the requests that have none.
type adapters struct {
	device  *machine.Device
	modules map[string]decoder.Module
	dtype   kernel.Type
	slots   []*slot
	rank    int
	stacks  map[string]stack // of each projection that any adapter has targeted
	layout  int              // changes when the stacks move, and graphs that read them are stale
	uses    int
}

func newAdapters(s settings) *adapters {
	return &adapters{device: s.device, modules: s.modules, dtype: value.TypeOf(s.computeType), slots: []*slot{{}}}
}

func (a *adapters) acquire(l lora) (*slot, error) {
	at := slices.IndexFunc(a.slots, func(s *slot) bool { return s.fingerprint == l.fingerprint })
	if at < 0 {
		at = a.vacancy()
		err := a.device.Use(func() error {
			if err := a.makeRoom(l, at); err != nil {
				return fmt.Errorf("there is no room for the adapter: %w", err)
			}
			return a.load(l, at)
		})
		if err != nil {
			return nil, err
		}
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

// makeRoom moves the stacks to larger ones, if they lack a slot, the rank or a target. It is called inside Use.
func (a *adapters) makeRoom(l lora, at int) error {
	slots, rank := len(a.slots), max(a.rank, kernel.RoundUp(l.rank, kernel.RankStep))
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
		stacks[name] = stack{m, down, up}
		if err := cmp.Or(downErr, upErr); err != nil {
			return errors.Join(err, a.free(stacks))
		}
	}
	for len(a.slots) < slots {
		a.slots = append(a.slots, &slot{index: len(a.slots)})
	}
	old := a.stacks
	a.stacks, a.rank = stacks, rank
	a.layout++
	return a.free(old)
}

func (a *adapters) free(stacks map[string]stack) (err error) {
	for _, s := range stacks {
		err = errors.Join(err, free(a.device, s.down, s.up))
	}
	return err
}

func (a *adapters) enlarged(old kernel.Buffer, slots, rank, width int) (kernel.Buffer, error) {
	if _, err := kernel.SizeOf(a.dtype, slots, rank, width); err != nil {
		return kernel.Buffer{}, err
	}
	larger, err := a.device.Alloc(a.dtype, slots*rank*width)
	if err != nil {
		return larger, err
	}
	calls := kernel.Sequence{kernel.Fill{Dst: larger}}
	if old.Present() {
		calls = append(calls, kernel.StridedCopy{
			Shape: []int{len(a.slots), a.rank * width}, SrcStrides: []int{a.rank * width, 1}, DstStrides: []int{rank * width, 1}, Src: old, Dst: larger,
		})
	}
	return larger, a.device.Run(loading, calls)
}

// loading names the work in errors.
const loading = "loading an adapter"

// load is called inside Use.
func (a *adapters) load(l lora, at int) (err error) {
	a.slots[at].fingerprint = unloaded
	longest := 0
	for _, layer := range l.layers {
		longest = max(longest, layer.down.Len, layer.up.Len)
	}
	staging, stagingErr := a.device.Alloc(a.dtype.Compute(), longest)
	turned, turnedErr := a.device.Alloc(a.dtype.Compute(), longest)
	defer func() { err = errors.Join(err, free(a.device, staging, turned)) }()
	if err := cmp.Or(stagingErr, turnedErr); err != nil {
		return err
	}
	for name, s := range a.stacks {
		down, up := s.down.Slice(at*a.rank*s.In, a.rank*s.In), s.up.Slice(at*a.rank*s.Out, a.rank*s.Out)
		err := a.device.Run(loading, kernel.Sequence{kernel.Fill{Dst: down}, kernel.Fill{Dst: up}})
		if layer, targeted := l.layers[name]; targeted && err == nil {
			err = a.copyLayer(down, up, layer, staging, turned)
		}
		if err != nil {
			return err
		}
	}
	if err := a.device.Sync(); err != nil {
		return err
	}
	a.slots[at].fingerprint = l.fingerprint
	return nil
}

// copyLayer scales and transposes the second matrix on the way.
func (a *adapters) copyLayer(down, up kernel.Buffer, layer loraLayer, staging, turned kernel.Buffer) error {
	upload := func(host kernel.Buffer, then ...kernel.Call) error {
		if err := a.device.Upload(staging.Slice(0, host.Len), host); err != nil {
			return err
		}
		return a.device.Run(loading, kernel.Sequence(then))
	}
	if err := upload(layer.down, rounding(staging, down, layer.down.Len)); err != nil {
		return err
	}
	n, outputs := layer.up.Len, layer.up.Len/layer.rank
	staging, turned = staging.Slice(0, n), turned.Slice(0, n)
	return upload(layer.up,
		kernel.StridedCopy{Shape: []int{layer.rank, outputs}, SrcStrides: []int{1, layer.rank}, DstStrides: []int{outputs, 1}, Src: staging, Dst: turned},
		kernel.Axpby{A: layer.scale, X: turned, Out: turned}, rounding(turned, up, n))
}

// rounding moves the first n elements of src to dst, which may have a narrower type.
func rounding(src, dst kernel.Buffer, n int) kernel.Call {
	if src.Type == dst.Type {
		return kernel.Copy{Src: src.Slice(0, n), Dst: dst.Slice(0, n)}
	}
	return kernel.Cast{Src: src.Slice(0, n), Dst: dst.Slice(0, n)}
}
