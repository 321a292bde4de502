package generate

import (
	"errors"
	"unsafe"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
)

// graph is a part of a step. Its inputs lie side by side, both on the host and on the device, so that one copy sets them.
type graph struct {
	*machine.Decoder
	nodes        *gorgonia.ExprGraph
	device       *machine.Device
	bytes        int      // of the inputs
	locate       []func() // tell each input where it lies, once the graph is compiled
	host, memory kernel.Buffer
}

func newGraph(d *machine.Device) *graph { return &graph{nodes: gorgonia.NewGraph(), device: d} }

// input is a leaf of a graph, and its elements on the host, which are set before each run.
type input[T int32 | int64 | float64] struct {
	node   *nn.Node
	values []T
	offset int // in bytes, among the graph's inputs
}

func newInput[T int32 | int64 | float64](g *graph, name string, shape ...int) *input[T] {
	dt := tensor.New(tensor.WithBacking([]T{0})).Dtype()
	in := &input[T]{offset: g.reserve(value.Spec{Dtype: dt, Shape: shape})}
	in.node = g.leaf(name, dt, shape, func() kernel.Buffer {
		in.values = kernel.Elements[T](g.host.From(in.offset))[:kernel.Product(shape)]
		return g.memory.From(in.offset)
	})
	return in
}

// offsetOf is where element i lies among the graph's inputs.
func (in *input[T]) offsetOf(i int) int { return in.offset + i*int(unsafe.Sizeof(T(0))) }

// reserve returns the offset of new room among the inputs.
func (g *graph) reserve(s value.Spec) (offset int) {
	offset = g.bytes
	g.bytes += kernel.RoundUp(s.Len()*s.Type().Size(), kernel.Alignment)
	return offset
}

// leaf adds an input that begins at some memory of the device.
func (g *graph) leaf(name string, dt tensor.Dtype, shape []int, memory func() kernel.Buffer) *nn.Node {
	n := gorgonia.NewTensor(g.nodes, dt, len(shape), gorgonia.WithName(name), gorgonia.WithShape(shape...))
	g.locate = append(g.locate, func() { g.Bind(n, memory().As(value.TypeOf(dt)).Slice(0, kernel.Product(shape))) })
	return n
}

func (g *graph) compile(result *nn.Node) (err error) {
	if g.host, err = kernel.AllocHost(kernel.Uint8, g.bytes); err != nil {
		return err
	}
	if g.Decoder, err = machine.NewDecoder(g.device, g.nodes, result); err != nil {
		return err
	}
	err = g.device.Use(func() (err error) {
		if g.memory, err = g.device.Alloc(kernel.Uint8, g.bytes); err != nil {
			return err
		}
		return g.upload(0, g.bytes)
	})
	if err != nil {
		return errors.Join(err, g.close())
	}
	for _, locate := range g.locate {
		locate()
	}
	return nil
}

// upload copies the inputs between two offsets to the device. It is called inside Use.
func (g *graph) upload(from, to int) error {
	return g.device.Upload(g.memory.Slice(from, to-from), g.host.Slice(from, to-from))
}

func (g *graph) close() error {
	return errors.Join(g.Close(), g.device.Use(func() error { return free(g.device, g.memory) }))
}

// free passes over the buffers that are absent. It is called inside Use.
func free(d *machine.Device, buffers ...kernel.Buffer) (err error) {
	for _, b := range buffers {
		if b.Present() {
			err = errors.Join(err, d.Free(b))
		}
	}
	return err
}
