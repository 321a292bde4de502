package adapter

import (
	"errors"
	"fmt"
	"hash"
	"hash/fnv"
	"slices"
	"sync/atomic"

	"github.com/chewxy/hm"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// spec is the type and shape of a node.
type spec struct {
	value.Spec
	nodeType hm.Type
}

func specFor(dt tensor.Dtype, shape tensor.Shape) spec {
	s := spec{value.Spec{Dtype: dt, Shape: shape.Clone()}, dt}
	if len(shape) > 0 {
		s.nodeType = gorgonia.TensorType{Dims: len(shape), Of: dt}
	}
	return s
}

// base is what forward and backward ops have in common.
type base struct {
	name, label string
	out         spec
	overwrites  int  // the child whose memory the output may take, or −1
	ordered     bool // see Collective

	// These set apart the hashes of ops with one label.
	owner int64 // the ID of the node that a gradient belongs to
	salt  int

	graph      *graphState
	neverFirst atomic.Bool // it depends on another of our ops

	node     *Node
	children gorgonia.Nodes
	specs    []value.Spec // of the children

	kept     kernel.Buffer   // the output, warm from run to run
	packings []kernel.Buffer // of children that arrive as views
	facts    *facts
	machines atomic.Int64 // how many have been built that run this op
	failed   error
}

// attach adds a node for op, which embeds b. If the graph already has an equal
// node, that one is returned and op is dropped.
func (b *base) attach(op gorgonia.Op, children gorgonia.Nodes) (*Node, error) {
	var g *gorgonia.ExprGraph
	for _, child := range children {
		if native.IsConstant(child) && child.Graph() == nil {
			continue
		}
		if g != nil && child.Graph() != g {
			return nil, fmt.Errorf("%s belongs to another graph than the arguments before it", child.Name())
		}
		g = child.Graph()
	}
	if g == nil {
		return nil, errors.New("every argument is a constant outside any graph; add one with gorgonia.In")
	}
	var err error
	if b.ordered {
		if children, err = afterLastCollective(g, children); err != nil {
			return nil, err
		}
	}
	for i, child := range children {
		if native.IsLooseConstant(child) {
			if children[i], err = native.AddConstant(g, child); err != nil {
				return nil, err
			}
		}
		b.specs = append(b.specs, value.SpecOf(child))
	}
	b.graph = stateOf(g)
	native.SeparateHashes(g)
	for b.collides(op, children) {
		b.salt++
	}
	n, err := gorgonia.ApplyOp(op, children...)
	if err != nil {
		return nil, err
	}
	b.node, b.children = n, native.Children(n)
	b.packings = make([]kernel.Buffer, len(children))
	return n, nil
}

// collides reports whether op's node would have the hash of one that is not equal to it.
func (b *base) collides(op gorgonia.Op, children gorgonia.Nodes) bool {
	holder, taken := native.HashHolder(b.graph.g, op, b.out.nodeType, b.out.Shape, children)
	if holder == nil {
		return taken
	}
	other := ours(holder)
	return other == nil || other.label != b.label || other.owner != b.owner || other.salt != b.salt ||
		other.out.Dtype != b.out.Dtype || !slices.Equal(other.out.Shape, b.out.Shape) || !slices.Equal(native.Children(holder), children)
}

func (b *base) core() *base { return b }

// ours returns the base of n's op, or nil if the op is not one of ours.
func ours(n *Node) *base {
	if op, ok := n.Op().(interface{ core() *base }); ok {
		return op.core()
	}
	return nil
}

func (b *base) Arity() int { return len(b.specs) }

// Type accepts any arguments, since ops check theirs before they are applied.
func (b *base) Type() hm.Type {
	types := make([]hm.Type, 0, len(b.specs)+1)
	for i := range b.specs {
		types = append(types, hm.TypeVariable('c'+rune(i))) // Gorgonia keeps b for the result
	}
	return hm.NewFnType(append(types, b.out.nodeType)...)
}

func (b *base) InferShape(...gorgonia.DimSizer) (tensor.Shape, error) {
	return b.out.Shape.Clone(), nil
}

func (b *base) ReturnsPtr() bool { return true }

// CallsExtern would make the tape machine allocate the output on every run.
func (b *base) CallsExtern() bool { return false }

// OverwritesInput is asked when a tape machine is compiled, so the graph is whole.
func (b *base) OverwritesInput() int {
	b.graph.noteCollision()
	if b.overwrites >= 0 && b.learn().mayOverwrite {
		return b.overwrites
	}
	return -1
}

func (b *base) WriteHash(h hash.Hash) { _, _ = fmt.Fprint(h, "fusegrad:", b.label, b.owner, b.salt) }

func (b *base) Hashcode() uint32 {
	h := fnv.New32a()
	b.WriteHash(h)
	return h.Sum32()
}

func (b *base) String() string { return b.label }

// SetTraining is the one call that an op gets from each machine that will run it.
func (b *base) SetTraining(bool) error {
	b.machines.Add(1)
	return nil
}

// do runs the op for Do.
func (b *base) do(run func(granted bool, values []gorgonia.Value) (kernel.Buffer, error), granted bool, values []gorgonia.Value) (v gorgonia.Value, err error) {
	defer guard(b.name, &err)
	if len(values) != len(b.specs) {
		return nil, fmt.Errorf("got %d values; want %d", len(values), len(b.specs))
	}
	out, err := run(granted, values)
	if err != nil {
		return nil, err
	}
	return b.out.Wrap(out), nil
}

// call serves both Do and UsePreallocDo. The machine grants an input's memory by
// passing that input as prealloc. If that call fails it tries Do, which must
// not compute from what may be half overwritten.
func (b *base) call(run func(bool, []gorgonia.Value) (kernel.Buffer, error), prealloc gorgonia.Value, values []gorgonia.Value) (gorgonia.Value, error) {
	growStack(0)
	if prealloc == nil && b.failed != nil {
		err := b.failed
		b.failed = nil
		return nil, err
	}
	granted := b.overwrites >= 0 && b.overwrites < len(values) && prealloc == values[b.overwrites]
	v, err := b.do(run, granted, values)
	if err != nil && granted {
		b.failed = err
	}
	return v, err
}

// growStack makes room for an op while the stack is shallow. The tape machine starts a goroutine for
// each run, and doubling its stack again and again from deep inside would cost more than a small op.
//
//go:noinline
func growStack(i int) byte {
	if i == 0 { // so that the frame is not cleared
		return 0
	}
	var frame [12 << 10]byte
	return frame[i]
}

// atHome reports whether values are those of the nodes that the op was built
// on. They are not in a cloned graph, which shares its ops with the original,
// nor under TraceExec. Then no buffer is kept and no fact about the graph holds.
func (b *base) atHome(values []gorgonia.Value) bool {
	for i, child := range b.children {
		if child.Value() != values[i] {
			return false
		}
	}
	return true
}

// read returns the packed elements of child i.
func (b *base) read(i int, v gorgonia.Value, home bool) (kernel.Buffer, error) {
	packing := new(kernel.Buffer)
	if home {
		packing = &b.packings[i]
	}
	buf, err := b.specs[i].Read(v, packing)
	if err == nil && buf.Type.IsHalf() {
		err = checkHalfSource(b.children[i], v)
	}
	if err != nil {
		err = fmt.Errorf("the value of %s %w", b.children[i].Name(), err)
	}
	return buf, err
}

// checkHalfSource refuses the gradient of a Slice that Gorgonia's own engine has silently left at zero.
func checkHalfSource(n *Node, v gorgonia.Value) error {
	if t, ok := v.(*tensor.Dense); ok && native.Kind(n) == "sliceIncrOp" {
		if _, ok := t.Engine().(value.HalfEngine); !ok {
			return errors.New("is the gradient of a slice of half values, which needs half.NewTapeMachine")
		}
	}
	return nil
}

// output returns the op's own buffer.
func (b *base) output(home bool) kernel.Buffer {
	if !home {
		return b.out.NewHost()
	}
	if !b.kept.Present() {
		b.kept = b.out.NewHost()
	}
	return b.kept
}

func (b *base) run(c kernel.Call) error { return cpu.Backend{}.Run(b.name, c) }

// alone reports whether operand i shares no memory with the others.
func alone(i int, operands []kernel.Buffer) bool {
	for j, other := range operands {
		if j != i && other.Present() && other.Overlaps(operands[i]) {
			return false
		}
	}
	return true
}
