package fuse

import (
	"fmt"
	"hash"
	"hash/fnv"
	"slices"
	"sync"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// wrapper runs a native op. Package native sees through it, so every machine treats it as that op.
type wrapper struct{ gorgonia.SDOp }

func (w wrapper) Unwrap() gorgonia.Op { return w.SDOp }

func (w wrapper) UsePreallocDo(prealloc gorgonia.Value, inputs ...gorgonia.Value) (gorgonia.Value, error) {
	if op, ok := w.SDOp.(gorgonia.UsePreallocDoer); ok {
		return op.UsePreallocDo(prealloc, inputs...)
	}
	return w.Do(inputs...)
}

func (w wrapper) SetTraining(training bool) error {
	if op, ok := w.SDOp.(gorgonia.TrainModeOp); ok {
		return op.SetTraining(training)
	}
	return nil
}

// mended is a native op whose value is right, with other ways to its gradient.
//
// Gorgonia writes each gradient twice: as nodes for gorgonia.Grad, and as code for the Lisp machine.
// That code is often wrong or missing, so here the Lisp machine runs the nodes.
type mended struct {
	wrapper
	gradient gradientFunc // of an op with one operand, if the native one is wrong

	mu       sync.Mutex // clones of a graph share its ops
	backward *backwardGraph
}

type gradientFunc func(x, y, upstream *node) (*node, error)

func isMended(n *node) bool {
	_, ok := n.Op().(*mended)
	return ok
}

func hasOwnGradient(n *node) bool {
	m, ok := n.Op().(*mended)
	return ok && m.gradient != nil
}

// mend applies the op of n, as a mended one, to what stands for its operands.
func (r *rewriter) mend(n *node, gradient gradientFunc) (*node, error) {
	return gorgonia.ApplyOp(mending(ownOp(n), gradient), r.operands(n)...)
}

func mending(op gorgonia.Op, gradient gradientFunc) *mended {
	if m, ok := op.(*mended); ok {
		op = m.Unwrap()
	}
	return &mended{wrapper: wrapper{op.(gorgonia.SDOp)}, gradient: gradient}
}

func (r *rewriter) operands(n *node) (operands gorgonia.Nodes) {
	for _, child := range native.Children(n) {
		operands = append(operands, r.get(child))
	}
	return operands
}

// ownOp returns the op of n for another node. Some ops save what their gradients need, so each node must have its own.
func ownOp(n *node) gorgonia.Op {
	ints := func(names ...string) (values []int) {
		for _, name := range names {
			values = append(values, native.Int(n, name))
		}
		return values
	}
	input := func() *node { return inputLike(gorgonia.NewGraph(), "x", operand(n, 0)) }
	var made *node
	switch native.Kind(n) {
	case "maxPoolOp":
		pad := ints("padNorth", "padWest")
		if native.Bool(n, "explicitPadding") {
			pad = ints("padNorth", "padSouth", "padWest", "padEast")
		}
		made = gorgonia.Must(gorgonia.MaxPool2D(input(), ints("h", "w"), pad, ints("strideH", "strideW")))
	case "GroupNormOp":
		x := input()
		gorgonia.Must(gorgonia.GroupNorm(x, x, x, native.Int(n, "numGroups"), native.Int(n, "numChannels"), native.Float(n, "epsilon")))
		made = x.Graph().AllNodes()[1] // the scale and the bias come after it
	default:
		if isMended(n) {
			return n.Op()
		}
		return native.Op(n)
	}
	if isMended(n) {
		return mending(made.Op(), nil)
	}
	return made.Op()
}

func lispGradient(r *rewriter, n *node) (*node, error) {
	if !isWrongOnLisp(n) {
		return nil, nil
	}
	return r.mend(n, nil)
}

// isWrongOnLisp reports whether the Lisp machine can get the gradient of native op n wrong, though gorgonia.Grad is right.
func isWrongOnLisp(n *node) bool {
	if !hasValue(n) || !isFloat(n) || isMended(n) {
		return false
	}
	switch native.Kind(n) {
	case "maxPoolOp", "GroupNormOp", "im2colOp", "upsampleOp", "minBetween", "maxBetween":
		return true
	case "sumOp": // it leaves its gradient in another shape for the next run
		return slices.ContainsFunc(native.Readers(n), func(reader *node) bool {
			return is(reader, "sliceOp") || is(reader, "transposeOp") || is(reader, "sumOp") && !reader.IsScalar()
		})
	case "elemUnaryOp", "elemBinOp":
		if n.IsScalar() || !slices.Contains(n.Op().(gorgonia.SDOp).DiffWRT(len(native.Children(n))), true) {
			return false
		}
		// Adding a product to a tensor of one element writes over a factor.
		return size(n) == 1 || slices.ContainsFunc(native.Children(n), func(x *node) bool { return spillsOnLisp(x, n) })
	default:
		return false
	}
}

// spillsOnLisp reports whether the gradient that x has so far would be added to each element of
// that of elementwise op n. A constant does no harm in a product or a quotient.
func spillsOnLisp(x, n *node) bool {
	dividend, _ := binary(n, "÷")
	return x.IsScalar() && (!native.IsConstant(x) || dividend == nil && eitherWay(n, "⊙") == nil)
}

func (m *mended) WriteHash(h hash.Hash) {
	_, _ = fmt.Fprint(h, "fusegrad:mended", m.gradient != nil)
	m.SDOp.WriteHash(h)
}

func (m *mended) Hashcode() uint32 {
	h := fnv.New32a()
	m.WriteHash(h)
	return h.Sum32()
}

func (m *mended) SymDiff(inputs gorgonia.Nodes, output, upstream *node) (gorgonia.Nodes, error) {
	if m.gradient == nil {
		return m.SDOp.SymDiff(inputs, output, upstream)
	}
	first := len(output.Graph().AllNodes())
	gradient, err := m.gradient(inputs[0], output, upstream)
	for _, n := range output.Graph().AllNodes()[first:] {
		native.MarkGradient(n)
	}
	return gorgonia.Nodes{gradient}, err
}

func (m *mended) DoDiff(_ gorgonia.ExecutionContext, inputs gorgonia.Nodes, output *node) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.backward == nil {
		if m.backward, err = newBackwardGraph(m, inputs, output); err != nil {
			return err
		}
	}
	return m.backward.addTo(inputs, output)
}

// backwardGraph is a graph of one op and its gradients.
type backwardGraph struct {
	inputs, gradients gorgonia.Nodes
	upstream          *node
	vm                gorgonia.VM
}

func inputLike(g *gorgonia.ExprGraph, name string, n *node) *node {
	return gorgonia.NewUniqueNode(gorgonia.WithType(n.Type()), gorgonia.In(g), gorgonia.WithName(name), gorgonia.WithShape(n.Shape()...))
}

func newBackwardGraph(op gorgonia.Op, inputs gorgonia.Nodes, output *node) (*backwardGraph, error) {
	g := gorgonia.NewGraph()
	b := &backwardGraph{upstream: inputLike(g, "upstream", output)}
	for i, x := range inputs {
		b.inputs = append(b.inputs, inputLike(g, fmt.Sprint("input ", i), x))
	}
	y, err := gorgonia.ApplyOp(op, b.inputs...)
	if err != nil {
		return nil, err
	}
	if b.gradients, err = gorgonia.Backpropagate(gorgonia.Nodes{y}, gorgonia.Nodes{b.upstream}, b.inputs); err != nil {
		return nil, err
	}
	b.vm = gorgonia.NewTapeMachine(g)
	return b, nil
}

// addTo adds to the gradients of the inputs what that of the output gives them.
func (b *backwardGraph) addTo(inputs gorgonia.Nodes, output *node) error {
	upstream, err := output.Grad()
	if err == nil {
		err = gorgonia.UnsafeLet(b.upstream, upstream)
	}
	for i := 0; err == nil && i < len(inputs); i++ {
		err = gorgonia.UnsafeLet(b.inputs[i], inputs[i].Value())
	}
	if err != nil {
		return err
	}
	defer b.vm.Reset()
	if err := b.vm.RunAll(); err != nil {
		return err
	}
	for i, x := range inputs {
		if native.IsConstant(x) {
			continue
		}
		total, err := x.Grad()
		if err != nil {
			return err
		}
		term, err := value.SpecOf(x).Fetch(b.gradients[i].Value())
		if err == nil {
			err = value.AddTo(value.SpecOf(x), total, term)
		}
		if err != nil {
			return fmt.Errorf("the gradient of %s %w", x.Name(), err)
		}
	}
	return nil
}
