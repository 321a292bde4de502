package adapter

import (
	"log/slog"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/native"
)

// gorgonia.Log turns Gorgonia's own softmax into a log-softmax, but cannot know ours. Where a probability
// underflows it then gives −Inf, and its gradient divides by 0. The gradient is mended here for every machine.
// The value is mended on our machines, which choose their own kernels; Gorgonia's get a warning.

// IsSoftMax reports whether n is any softmax of ours.
func IsSoftMax(n *Node) bool {
	f, ok := n.Op().(*forward)
	return ok && f.def.Probabilities
}

// LogOf returns the op that gives the logarithm of softmax n from its inputs, or nil if there is none.
func LogOf(n *Node) Op {
	if f, ok := n.Op().(*forward); ok {
		return f.def.Log
	}
	return nil
}

// NoteReplaced says that n will not run. If it is the Log of a softmax of ours, no machine warns of it.
func NoteReplaced(n *Node) {
	if f := softMaxUnderLog(n); f != nil {
		f.logReplaced = true
	}
}

func isNative(n *Node, kind, name string) bool {
	return native.Kind(n) == kind && n.Op().String() == name
}

func isLog(n *Node) bool { return isNative(n, "elemUnaryOp", "ln") }

// softMaxUnderLog returns the softmax that n is the native Log of, or nil.
func softMaxUnderLog(n *Node) *forward {
	if !isLog(n) {
		return nil
	}
	if p := native.Children(n)[0]; IsSoftMax(p) {
		return p.Op().(*forward)
	}
	return nil
}

// warnOfLog warns, once for each graph, if a native Log reads these probabilities.
func (f *forward) warnOfLog() {
	if !f.def.Probabilities || f.logReplaced || !slices.ContainsFunc(native.Readers(f.node), isLog) {
		return
	}
	if !f.graph.warnedOfLog.Swap(true) {
		slog.Warn("fusegrad: gorgonia.Log of a fused softmax is -Inf wherever a probability underflows; "+
			"use ops.LogSoftMax, fuse.Rewrite or ops.NewMachine", "node", f.node.Name())
	}
}

// logStep is the work of n as a log-softmax, if it is the native Log of a softmax that has one.
func logStep(n *Node) (Step, bool) {
	f := softMaxUnderLog(n)
	if f == nil {
		return Step{}, false
	}
	if f.def.Log == nil {
		f.warnOfLog()
		return Step{}, false
	}
	p := native.Children(n)[0]
	def, err := define(f.name, f.def.Log, native.Children(p)[:f.inputs])
	if err != nil {
		return Step{}, false
	}
	log := &forward{base: base{name: f.name, label: def.label}, def: def, inputs: f.inputs}
	s := log.step(p, nil)
	s.Writes = gorgonia.Nodes{n}
	return s, true
}

// Needs lists the nodes that must run before the Step of n.
func Needs(n *Node) gorgonia.Nodes {
	if s, ok := logStep(n); ok {
		return s.Reads
	}
	if f, ok := n.Op().(*forward); ok {
		return native.Children(n)[:f.inputs]
	}
	return native.Children(n)
}

// splitUpstream finds, among the terms of the gradient of probabilities p, the quotient that
// came from their Log. It returns that Log's own gradient, or nil, and the other terms.
func splitUpstream(p, upstream *Node) (ofLog *Node, others gorgonia.Nodes) {
	readers := native.Readers(p)
	i := slices.IndexFunc(readers, isLog)
	if i < 0 || readers[i].Deriv() == nil || !slices.Equal(readers[i].Deriv().Shape(), p.Shape()) {
		return nil, nil
	}
	ofLog = readers[i].Deriv()
	isQuotient := func(n *Node) bool {
		return isNative(n, "elemBinOp", "÷ false") && slices.Equal(native.Children(n), gorgonia.Nodes{ofLog, p})
	}
	// Gorgonia adds the terms from left to right.
	for sum := upstream; !isQuotient(sum); {
		if !isNative(sum, "elemBinOp", "+ false") {
			return nil, nil
		}
		terms := native.Children(sum)
		if isQuotient(terms[1]) {
			return ofLog, append(others, terms[0])
		}
		sum, others = terms[0], append(others, terms[1])
	}
	return ofLog, others
}

// diffThroughLog gives the gradients of a softmax from that of its Log, and from the other terms of its own.
func (f *forward) diffThroughLog(inputs gorgonia.Nodes, output, ofLog *Node, others gorgonia.Nodes) (gorgonia.Nodes, error) {
	g := output.Graph()
	defer func(first int) {
		for _, n := range g.AllNodes()[first:] {
			native.MarkGradient(n)
		}
	}(len(g.AllNodes()))
	log, err := ApplyAs(f.name, f.def.Log, inputs[:f.inputs]...)
	if err != nil {
		return nil, err
	}
	grads, err := log.Op().(*forward).diff(inputs, log, ofLog)
	if err != nil || len(others) == 0 {
		return grads, err
	}
	rest, err := gorgonia.ReduceAdd(others)
	if err != nil {
		return nil, err
	}
	direct, err := f.diff(inputs, output, rest)
	for i := 0; err == nil && i < len(grads); i++ {
		if grads[i] != nil {
			grads[i], err = gorgonia.Add(grads[i], direct[i])
		}
	}
	return grads, err
}
