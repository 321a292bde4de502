package fuse

import (
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// What becomes of the nodes that a rewrite's results do not need.

// retire marks the nodes for Prune to leave out.
func (r *rewriter) retire() {
	gone := retiredOf(r.graph)
	var packs gorgonia.Nodes
	for i, n := range r.graph.AllNodes() {
		_, old := r.uses[n]
		switch {
		case r.live[n]:
			gone[n.ID()] = false
		case !n.IsVar() && (old || i >= r.known || isLeftBehind(n)):
			gone[n.ID()] = true
			adapter.NoteReplaced(n)
			if adapter.IsPack(n) {
				packs = append(packs, n)
			}
		}
	}
	for _, n := range packs {
		r.retireResults(n, gone)
	}
}

// retireResults retires the other results of a replaced op, which come with it whether they
// are wanted or not. They are made from its pack by nodes of its name.
func (r *rewriter) retireResults(n *node, gone map[int64]bool) {
	for _, reader := range native.Readers(n) {
		if adapter.NameOf(reader) == adapter.NameOf(n) && !adapter.IsPack(reader) {
			r.retireUnread(reader, gone)
			r.retireResults(reader, gone)
		}
	}
}

// retireUnread retires n, and then whatever only retired nodes read.
func (r *rewriter) retireUnread(n *node, gone map[int64]bool) {
	gone[n.ID()] = true
	for _, child := range native.Children(n) {
		if _, known := gone[child.ID()]; known || child.IsVar() {
			continue
		}
		if !slices.ContainsFunc(native.Readers(child), func(reader *node) bool { return !gone[reader.ID()] && !adapter.IsMarker(reader) }) {
			r.retireUnread(child, gone)
		}
	}
}

// isLeftBehind reports whether n is the p·y of a log(p·y), which Gorgonia builds as log p + log y.
// It turns the softmax itself into log p, so n no longer means anything.
func isLeftBehind(n *node) bool {
	for _, factors := range eitherWay(n, "⊙") {
		if _, ok := asNative(factors[0], true); !ok || slices.ContainsFunc(native.Readers(n), isWork) {
			continue
		}
		_, both := asNative(factors[1], true)
		isLogOfOther := func(terms [2]*node) bool {
			return terms[0] == factors[0] && (unary(terms[1], "ln") == factors[1] || both && terms[1] == factors[1])
		}
		for _, sum := range native.Readers(factors[0]) {
			if sum.ID() > n.ID() && slices.ContainsFunc(eitherWay(sum, "+"), isLogOfOther) {
				return true
			}
		}
	}
	return false
}

func isWork(n *node) bool { return !adapter.IsMarker(n) }

// disarm makes those nodes harmless to the results, should a machine run them.
func (r *rewriter) disarm() error {
	gone := retiredOf(r.graph)
	for _, n := range slices.Clone(r.graph.AllNodes()) {
		if r.live[n] || !hasValue(n) || len(native.Children(n)) == 0 || adapter.IsMarker(n) || native.IsGradient(n) {
			continue
		}
		if err := pin(n, gone[n.ID()]); err != nil {
			return err
		}
		if !gone[n.ID()] {
			continue
		}
		rest(n)
		var sunk gorgonia.Nodes
		if !slices.ContainsFunc(native.Readers(n), hasValue) {
			sunk = append(sunk, n)
		}
		// gorgonia.Grad refuses a graph in which any node is read only by an op without a gradient.
		if _, ok := n.Op().(gorgonia.SDOp); !ok {
			sunk = append(sunk, slices.DeleteFunc(native.Children(n), func(child *node) bool { return r.live[child] })...)
		}
		if err := sink(sunk...); err != nil {
			return err
		}
	}
	return nil
}

func sink(nodes ...*node) error {
	for _, n := range nodes {
		if _, err := adapter.Sink(n); err != nil {
			return err
		}
	}
	return nil
}

// resting is the op of a replaced node. The Lisp machine differentiates every node of its graph, and
// many native ops set the gradient of their operand, where they should add to it. So this one passes on no zeros.
type resting struct{ wrapper }

func rest(n *node) {
	_, onLisp := n.Op().(gorgonia.ADOp)
	// gorgonia.UnsafeLet knows a Slice by the type of its op, and a Slice does add.
	if op, ok := n.Op().(gorgonia.SDOp); ok && onLisp && native.Kind(n) != "" && !native.IsWrapped(n) && !is(n, "sliceOp") {
		native.Wrap(n, &resting{wrapper{op}})
	}
}

func (r *resting) DoDiff(ctx gorgonia.ExecutionContext, inputs gorgonia.Nodes, output *node) error {
	upstream, err := output.Grad()
	if err != nil {
		return err
	}
	if bytes := value.Storage(upstream); bytes.Present() && !slices.ContainsFunc(kernel.Elements[byte](bytes), func(b byte) bool { return b != 0 }) {
		return nil
	}
	return r.SDOp.(gorgonia.ADOp).DoDiff(ctx, inputs, output)
}

// pin keeps the memory that n reads through a native alias from being written over, by n or before it.
func pin(n *node, retired bool) error {
	if n.IsScalar() && !retired { // it may be a cost, which the Lisp machine knows by its having no reader
		return nil
	}
	for _, child := range native.Children(n) {
		shared := gorgonia.Nodes{child}
		for last := child; isAlias(last) || is(last, "dropoutOp"); shared = append(shared, last) {
			last = operand(last, 0)
		}
		if len(shared) == 1 || shared[len(shared)-1].IsVar() && native.Overwritable(n) != child {
			continue
		}
		if _, err := adapter.Pin(n, shared...); err != nil {
			return err
		}
	}
	return nil
}
