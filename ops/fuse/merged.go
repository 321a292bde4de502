package fuse

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/ops"
)

// Gorgonia can return one node for two things. Log(p) turns a softmax p itself into its logarithm, and
// a new op is merged with an old one of its hash, which leaves out some parameters. The graph keeps
// few traces of which reader meant which. This file follows those, and warns of the rest.

// edge is a node's operand.
type edge struct {
	reader   *node
	position int
}

// meaning is what a reader wants of a softmax.
type meaning int

const (
	asComputed meaning = iota
	probabilities
	logarithms
)

// getAs is get for a reader that means something by n.
func (r *rewriter) getAs(n *node, m meaning) (*node, error) {
	if m == asComputed {
		return r.get(n), nil
	}
	axis, _ := native.SoftMaxAxis(n)
	if m == logarithms {
		return ops.LogSoftMax(r.get(operand(n, 0)), axis)
	}
	return ops.SoftMax(r.get(operand(n, 0)), axis)
}

// sliceHashPeriod is 256 because the hash of a Slice has only the low byte of each bound.
const sliceHashPeriod = 256

// findMerged must come before anything asks for a node's readers; see native.TimesBuilt.
func (r *rewriter) findMerged(repair bool) {
	var softMaxes []*node
	for _, n := range inOrder(ancestors(slices.Concat(r.outputs, r.reads))) {
		if other := lookAlike(n); other != "" && native.TimesBuilt(n) > 1 {
			r.report.note(Warning, "", n, "it was built twice, and Gorgonia returns the first node "+other)
		}
		if is(n, "softmaxOp") && (native.Bool(n, "isLog") || native.TimesBuilt(n) > 1) {
			softMaxes = append(softMaxes, n)
		}
	}
	for _, n := range softMaxes {
		r.part(n, repair)
	}
}

// lookAlike names the other op that may have been merged with n, if there can be one.
func lookAlike(n *node) string {
	switch native.Kind(n) {
	case "dropoutOp":
		return "for a second Dropout of its input, whatever the rate; use ops.Dropout"
	case "sparsemaxOp":
		if n.Dims() > 1 {
			return "for a Sparsemax along another axis"
		}
	case "sliceOp":
		length := operand(n, 0).Shape()[native.Int(n, "along")]
		if s := native.SliceOf(n); s != nil && (s.Start() >= sliceHashPeriod || s.End()+sliceHashPeriod <= length) {
			return fmt.Sprintf("for a Slice that is a multiple of %d places further on", sliceHashPeriod)
		}
	}
	return ""
}

// part works out which readers of softmax n mean the probabilities, and which their logarithms.
func (r *rewriter) part(n *node, repair bool) {
	edges := r.edgesTo(n)
	meant := map[edge]meaning{}
	if native.Bool(n, "isLog") {
		before := lastReadBeforeLog(edges)
		for _, e := range edges {
			if e.reader.ID() <= before {
				meant[e] = probabilities
			}
		}
	}
	unknown := slices.DeleteFunc(slices.Clone(edges), func(e edge) bool { return meant[e] != asComputed })
	doubts := len(unknown)
	if slices.Contains(r.outputs, n) {
		doubts++
	}
	guessed := guessEntropies(n, unknown, meant)
	repaired := false
	for e, m := range meant {
		if _, rewritten := r.uses[e.reader]; repair && rewritten && !r.frozen[e.reader] {
			r.meant[e], repaired = m, true
		} else {
			doubts += 2
		}
	}
	if repaired {
		r.report.note(Fused, Probabilities, n, "")
	}
	const cause, cure = "Gorgonia makes one node of a softmax and its logarithm", "; use ops.SoftMax and ops.LogSoftMax"
	switch {
	case guessed && repaired:
		r.report.note(Warning, Probabilities, n, cause+", and its product with itself is taken for p·log p"+cure)
	case doubts < 2 || hasExpTimesLog(n, unknown):
	case native.Bool(n, "isLog"):
		r.report.note(Warning, Probabilities, n, cause+", so readers that want the probabilities get the logarithms"+cure)
	default:
		r.report.note(Warning, Probabilities, n, cause+", and it was built twice; readers of a LogSoftMax get the probabilities"+cure)
	}
}

// edgesTo lists where the elements of n are read.
func (r *rewriter) edgesTo(n *node) (edges []edge) {
	gone := retiredOf(r.graph)
	for _, reader := range native.Readers(n) {
		_, rewritten := r.uses[reader]
		if native.ReadsShapeOnly(reader) || !rewritten && (gone[reader.ID()] || !isWork(reader) || native.IsGradient(reader) || isLeftBehind(reader)) {
			continue
		}
		for i, child := range native.Children(reader) {
			if child == n {
				edges = append(edges, edge{reader, i})
			}
		}
	}
	return edges
}

// lastReadBeforeLog is the id of the last Read that was made while its operand was still a plain softmax,
// or −1. A Read is named after its operand as that was then, and ids count up.
func lastReadBeforeLog(edges []edge) int64 {
	last := int64(-1)
	for _, e := range edges {
		if native.ReadTarget(e.reader) != nil && strings.HasPrefix(e.reader.Name(), fmt.Sprintf("read Softmax{%d, false}", native.Int(operand(e.reader, 0), "axis"))) {
			last = max(last, e.reader.ID())
		}
	}
	return last
}

// guessEntropies takes n·n for p·log p, and n·(n − m) for p·(log p − m), under any constant factors.
func guessEntropies(n *node, unknown []edge, meant map[edge]meaning) (guessed bool) {
	for _, e := range unknown {
		weight := e
		for readers := native.Readers(weight.reader); len(readers) == 1 && isScaling(weight.reader); readers = native.Readers(weight.reader) {
			weight = edge{readers[0], slices.Index(native.Children(readers[0]), weight.reader)}
		}
		if meant[e] != asComputed || !isProduct(weight.reader) {
			continue
		}
		log, ok := termIn(edge{weight.reader, 1 - weight.position}, n)
		if ok && log != e && meant[log] != probabilities {
			meant[e], guessed = probabilities, true
			meant[log] = logarithms
			if native.Bool(n, "isLog") {
				defer delete(meant, log) // as it is, it can be fused further
			}
		}
	}
	return guessed
}

func isScaling(n *node) bool { return len(unscaled(n, keepsOrder).path) > 1 }

func isProduct(n *node) bool {
	return len(eitherWay(n, "⊙")) > 0 || is(n, "linAlgBinOp") && n.IsScalar()
}

// termIn finds where n enters the operand e, if that is n or a sum or difference with it, times a constant.
func termIn(e edge, n *node) (edge, bool) {
	for _, step := range unscaled(operand(e.reader, e.position), keepsOrder).path {
		if step == n {
			return e, true
		}
		e = edge{step, slices.Index(native.Children(step), n)}
	}
	minuend, _ := binary(e.reader, "-")
	return e, e.position >= 0 && (minuend != nil || len(eitherWay(e.reader, "+")) > 0)
}

// hasExpTimesLog reports whether exp(n) multiplies n, as only someone who knows n for a logarithm writes.
func hasExpTimesLog(n *node, edges []edge) bool {
	return native.Bool(n, "isLog") && slices.ContainsFunc(edges, func(e edge) bool {
		return isUnary(e.reader, "exp") && slices.ContainsFunc(native.Readers(e.reader), func(product *node) bool {
			if !isProduct(product) {
				return false
			}
			_, ok := termIn(edge{product, 1 - slices.Index(native.Children(product), e.reader)}, n)
			return ok
		})
	})
}
