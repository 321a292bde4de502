package fuse

import (
	"fmt"
	"reflect"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/ops"
)

type rewriter struct {
	graph          *gorgonia.ExprGraph
	rules          []rule
	outputs, reads gorgonia.Nodes
	known          int // how many nodes the graph had before
	// uses counts, for each node that the outputs and reads need, those that read its elements.
	uses     map[*node]int
	frozen   map[*node]bool
	paired   map[*node]bool // the maxima that some Σ exp(x − max) goes with
	replaced map[*node]*node
	report   Report
}

func newRewriter(outputs gorgonia.Nodes, rules []rule) *rewriter {
	g := outputs[0].Graph()
	r := &rewriter{
		graph: g, rules: rules, outputs: outputs, known: len(g.AllNodes()),
		uses: map[*node]int{}, paired: map[*node]bool{}, replaced: map[*node]*node{},
	}
	gone := retiredOf(g)
	for _, n := range g.AllNodes() {
		// What is read of an earlier backward pass stays as it is.
		if native.ReadTarget(n) != nil && !gone[n.ID()] && !native.IsGradient(operand(n, 0)) {
			r.reads = append(r.reads, n)
		}
	}
	var stateful gorgonia.Nodes
	for _, n := range inOrder(ancestors(slices.Concat(outputs, r.reads))) {
		r.uses[n] += 0
		for _, child := range native.Children(n) {
			if !native.ReadsShapeOnly(n) {
				r.uses[child]++
			}
		}
		if hasState(n) {
			stateful = append(stateful, n)
			r.report.note(Warning, "", n, "it may keep state, so it and all that it depends on are left as they are")
		}
		if s, ok := asExpSum(n); ok && s.max != nil {
			r.paired[s.max] = true
		}
	}
	for _, n := range outputs {
		r.uses[n]++
	}
	r.frozen = ancestors(stateful)
	return r
}

// hasState reports whether a second node with n's op might disturb the first.
func hasState(n *node) bool {
	if _, ours := adapter.Inputs(n, native.Children(n)); ours || len(native.Children(n)) == 0 {
		return false
	}
	pure := []string{"softmaxOp", "maxOp", "repeatOp", "sliceOp", "byIndicesOp", "dropoutOp", "maxPoolOp", "globalAveragePoolOp", "upsampleOp", "sparsemaxOp"}
	return native.Kind(n) == "" || reflect.TypeOf(n.Op()).Kind() == reflect.Pointer && !slices.Contains(pure, native.Kind(n))
}

// get returns the node that stands for n from now on.
func (r *rewriter) get(n *node) *node {
	if r.replaced[n] == nil {
		r.replaced[n] = r.replace(n)
	}
	return r.replaced[n]
}

func (r *rewriter) replace(n *node) *node {
	if n.Op() == nil || r.frozen[n] {
		return n
	}
	for i := 0; i < len(r.rules) && native.Kind(n) != "" && n.Type() != nil; i++ {
		fused, err := r.rules[i].apply(r, n)
		if err == nil && fused != nil {
			fused, err = reshaped(fused, n.Shape())
		}
		if err != nil {
			r.report.note(Missed, r.rules[i].name, n, err.Error())
		} else if fused != nil {
			r.report.note(Fused, r.rules[i].name, n, "")
			return fused
		}
	}
	rebuilt, err := r.rebuild(n)
	if err != nil {
		panic(fmt.Sprintf("%s cannot be made again: %v", n.Name(), err))
	}
	return rebuilt
}

func reshaped(n *node, to tensor.Shape) (*node, error) {
	if slices.Equal(n.Shape(), to) {
		return n, nil
	}
	return ops.Reshape(n, to)
}

// rebuild applies n's op to what stands for its operands.
func (r *rewriter) rebuild(n *node) (*node, error) {
	old := native.Children(n)
	inputs, ours := adapter.Inputs(n, old)
	if ours {
		old = inputs
	}
	operands := make(gorgonia.Nodes, len(old))
	for i, child := range old {
		operands[i] = r.get(child)
	}
	switch into := native.ReadTarget(n); {
	case slices.Equal(operands, old):
		return n, nil
	case ours:
		return adapter.Rebuild(n, operands)
	case into != nil:
		return gorgonia.Read(operands[0], into), nil
	case native.Kind(n) == "maxPoolOp": // each must have its own record of where the maxima were
		ints := func(names ...string) (values []int) {
			for _, name := range names {
				values = append(values, native.Int(n, name))
			}
			return values
		}
		pad := ints("padNorth", "padWest")
		if native.Bool(n, "explicitPadding") {
			pad = ints("padNorth", "padSouth", "padWest", "padEast")
		}
		return gorgonia.MaxPool2D(operands[0], ints("h", "w"), pad, ints("strideH", "strideW"))
	default:
		return gorgonia.ApplyOp(n.Op(), operands...)
	}
}

// shared is the error of a pattern that would not compute one of these nodes, which something else reads.
func (r *rewriter) shared(what string, nodes ...*node) error {
	for _, n := range nodes {
		if r.uses[n] > 1 {
			return fmt.Errorf("something else reads %s (%s)", what, label(n))
		}
	}
	return nil
}

// sharedInput is shared for a path that begins at the input of a softmax.
func (r *rewriter) sharedInput(what string, softMax along, path []*node) error {
	if r.uses[softMax.x] <= 1+softMax.rereads {
		path = path[1:]
	}
	return r.shared(what, path...)
}

func (r *rewriter) run() (results gorgonia.Nodes, err error) {
	for _, n := range slices.Concat(r.outputs, r.reads) {
		results = append(results, r.get(n))
	}
	live := ancestors(results)
	var dead gorgonia.Nodes
	for i, n := range r.graph.AllNodes() {
		if _, old := r.uses[n]; !live[n] && !n.IsVar() && (old || i >= r.known || isLeftBehind(n)) {
			dead = append(dead, n)
		}
	}
	for _, n := range dead {
		if n.Type() != nil && !native.IsConstant(n) && !adapter.IsMarker(n) && isRoot(n) {
			if _, err := adapter.Sink(n); err != nil {
				return nil, err
			}
		}
	}
	retire(r.graph, dead, live)
	r.warn(live, dead)
	return results[:len(r.outputs):len(r.outputs)], nil
}

func isRoot(n *node) bool {
	return !slices.ContainsFunc(native.Readers(n), func(r *node) bool { return r.Type() != nil })
}

// isLeftBehind reports whether n is the p·y of a log(p·y), which Gorgonia builds as log p + log y.
// It turns the softmax itself into log p, so n no longer means anything.
func isLeftBehind(n *node) bool {
	for _, factors := range eitherWay(n, "⊙") {
		if _, ok := asNative(factors[0], true); !ok || len(native.Readers(n)) > 0 {
			continue
		}
		for _, sum := range native.Readers(factors[0]) {
			if slices.ContainsFunc(eitherWay(sum, "+"), func(terms [2]*node) bool { return unary(terms[1], "ln") == factors[1] }) {
				return true
			}
		}
	}
	return false
}
