package fuse

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

type rewriter struct {
	graph          *gorgonia.ExprGraph
	rules          []rule
	outputs, reads gorgonia.Nodes
	known          int // how many nodes the graph had before
	// uses counts, for each node that the outputs and reads need, those that read its elements.
	uses     map[*node]int
	stateful gorgonia.Nodes
	frozen   map[*node]bool   // they, and all that they depend on
	meant    map[edge]meaning // where a reader means something else than its operand computes
	live     map[*node]bool   // what the results need
	paired   map[*node]bool   // the maxima that some Σ exp(x − max) goes with
	replaced map[*node]*node
	report   Report
}

func newRewriter(outputs gorgonia.Nodes, rules []rule) *rewriter {
	g := outputs[0].Graph()
	r := &rewriter{
		graph: g, rules: rules, outputs: outputs, known: len(g.AllNodes()),
		uses: map[*node]int{}, meant: map[edge]meaning{}, paired: map[*node]bool{}, replaced: map[*node]*node{},
	}
	gone := retiredOf(g)
	for _, n := range g.AllNodes() {
		// What is read of an earlier backward pass stays as it is.
		if native.ReadTarget(n) != nil && !gone[n.ID()] && !native.IsGradient(operand(n, 0)) {
			r.reads = append(r.reads, n)
		}
	}
	for _, n := range inOrder(ancestors(slices.Concat(outputs, r.reads))) {
		r.uses[n] += 0
		for _, child := range native.Children(n) {
			if !native.ReadsShapeOnly(n) {
				r.uses[child]++
			}
		}
		if hasState(n) {
			r.stateful = append(r.stateful, n)
		}
		if s, ok := asExpSum(n); ok && s.max != nil {
			r.paired[s.max] = true
		}
	}
	for _, n := range outputs {
		r.uses[n]++
	}
	r.frozen = ancestors(r.stateful)
	return r
}

// hasState reports whether a second node with n's op might disturb the first.
func hasState(n *node) bool {
	if _, ours := adapter.Inputs(n, native.Children(n)); ours || len(native.Children(n)) == 0 {
		return false
	}
	pure := []string{"softmaxOp", "maxOp", "repeatOp", "sliceOp", "byIndicesOp", "dropoutOp", "maxPoolOp", "globalAveragePoolOp", "upsampleOp", "sparsemaxOp", "avgPoolOp", "GroupNormOp"}
	return native.Kind(n) == "" || reflect.TypeOf(native.Op(n)).Kind() == reflect.Pointer && !slices.Contains(pure, native.Kind(n))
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
	for _, rule := range r.rules {
		if !rule.mayMatch(n) {
			continue
		}
		fused, err := rule.apply(r, n)
		if err == nil && fused != nil {
			fused, err = reshaped(fused, n.Shape())
		}
		if err != nil {
			r.report.note(Missed, rule.name, n, err.Error())
		} else if fused != nil {
			r.report.note(Fused, rule.name, n, "")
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
		var err error
		if operands[i], err = r.getAs(child, r.meant[edge{n, i}]); err != nil {
			return nil, err
		}
	}
	switch into := native.ReadTarget(n); {
	case slices.Equal(operands, old):
		return n, nil
	case ours:
		return adapter.Rebuild(n, operands)
	case into != nil:
		return gorgonia.Read(operands[0], into), nil
	default:
		return gorgonia.ApplyOp(ownOp(n), operands...)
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

// run replaces the outputs and the reads, and retires what they no longer need.
func (r *rewriter) run() (results gorgonia.Nodes) {
	for _, n := range r.outputs {
		results = append(results, r.get(n))
	}
	var reads gorgonia.Nodes
	for _, n := range r.reads {
		reads = append(reads, r.get(n))
	}
	r.live = ancestors(slices.Concat(results, reads))
	r.retire()
	return results
}

// keep sees to the results, and the operands of reads, that other ops read before the rewrite.
func (r *rewriter) keep(results gorgonia.Nodes) (err error) {
	isRead := func(n *node, by func(*node) bool) bool {
		return slices.ContainsFunc(native.Readers(n), func(reader *node) bool { return by(reader) && hasValue(reader) })
	}
	isLive := func(n *node) bool { return r.live[n] }
	wasLive := func(n *node) bool { _, ok := r.uses[n]; return ok }
	wanted := slices.Clone(r.outputs)
	for _, read := range r.reads {
		wanted = append(wanted, operand(read, 0))
	}
	for i, old := range wanted {
		n := r.get(old)
		// A machine may reuse the memory of a node that another reads, so the caller gets a copy.
		if i < len(results) && isRead(n, isWork) && !n.IsScalar() && len(native.Children(n)) > 0 && value.SpecOf(n).Type() != 0 {
			if n, err = adapter.ApplyAs("fuse.Copy", op.Copy{}, n); err != nil {
				return err
			}
			results[i], r.live[n] = n, true
		}
		// The Lisp machine takes a node that none reads for a cost.
		noCost := isRead(old, wasLive) || !old.IsScalar() && !slices.Contains(r.outputs, old)
		if noCost && !isRead(n, isLive) {
			if err := sink(n); err != nil {
				return err
			}
		}
	}
	return nil
}

// aboutOriginals makes the report of a later pass name the nodes that this one replaced.
func (r *rewriter) aboutOriginals(report Report) Report {
	originals := map[*node]*node{}
	for original, n := range r.replaced {
		originals[n] = original
	}
	for i, e := range report {
		report[i].Node = cmp.Or(originals[e.Node], e.Node)
	}
	return report
}
