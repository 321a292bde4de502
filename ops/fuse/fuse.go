// Package fuse finds, in a graph of Gorgonia's own ops, what the fused ops compute, and replaces it.
//
//	outputs, report, err := fuse.Rewrite(cost)
//	_, err = gorgonia.Grad(outputs[0], weights...)
//	vm := fuse.NewTapeMachine(g, gorgonia.BindDualValues(weights...))
//
// The new nodes lie in the same graph and read the same inputs and weights, so calls of Let,
// the solver and the targets of gorgonia.Read go on working.
package fuse

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/native"
)

type node = gorgonia.Node

// Rule names one kind of replacement.
type Rule string

// The rules. docs/fuse.md gives the patterns of each.
const (
	Attention          Rule = "Attention"
	LinearCrossEntropy Rule = "LinearCrossEntropy"
	CrossEntropy       Rule = "CrossEntropy"
	ScaledSoftMax      Rule = "ScaledSoftMax"
	SoftMin            Rule = "SoftMin"
	SoftMax            Rule = "SoftMax"
	LogSoftMax         Rule = "LogSoftMax"
	LogSumExp          Rule = "LogSumExp"
	SoftMaxStats       Rule = "SoftMaxStats"
	Product            Rule = "Product"
	Reshape            Rule = "Reshape"
	InverseSqrt        Rule = "InverseSqrt"
	Dropout            Rule = "Dropout"
	Probabilities      Rule = "Probabilities"
	Log2               Rule = "Log2"
	Pow                Rule = "Pow"
	Sum                Rule = "Sum"
	Max                Rule = "Max"
	Broadcast          Rule = "Broadcast"
	Slice              Rule = "Slice"
	Concat             Rule = "Concat"
	ByIndices          Rule = "ByIndices"
	AveragePool        Rule = "AveragePool"
	Sparsemax          Rule = "Sparsemax"
	Tensordot          Rule = "Tensordot"
	LispGradient       Rule = "LispGradient"
)

// A rule's apply returns the replacement of n, or nil if n is nothing like its pattern,
// or an error that says why a near miss is left. It takes its operands through r.get.
type rule struct {
	name  Rule
	apply func(r *rewriter, n *node) (*node, error)
}

// mayMatch reports whether n is one of Gorgonia's ops with a value, or the one op of ours that the rule can improve.
func (r rule) mayMatch(n *node) bool {
	return native.Kind(n) != "" && hasValue(n) || r.name == LogSoftMax && isOurLog(n)
}

// rules are tried in order on each node, from the outputs down, so the largest pattern wins.
func rules() []rule {
	return []rule{
		{Attention, attention},
		{LinearCrossEntropy, linearCrossEntropy},
		{CrossEntropy, crossEntropy},
		{SoftMin, softMin},
		{ScaledSoftMax, scaledSoftMax},
		{SoftMax, softMax},
		{LogSoftMax, logSoftMax},
		{LogSumExp, logSumExp},
		{SoftMaxStats, softMaxStats},
		{Product, product},
		{Reshape, reshape},
		{InverseSqrt, inverseSqrt},
		{Dropout, dropout},
		{Log2, log2},
		{Pow, pow},
		{Sum, sum},
		{Max, maximum},
		{Broadcast, broadcast},
		{Slice, slice},
		{Concat, concat},
		{ByIndices, byIndices},
		{AveragePool, averagePool},
		{Sparsemax, sparsemax},
		{Tensordot, tensordot},
		{LispGradient, lispGradient},
	}
}

// Rewrite returns, for each output, a node that computes the same through the fused ops, or
// the right value where Gorgonia's op is wrong. Call it before gorgonia.Grad, and give it every
// node whose Value you read. Then build the machine with [NewTapeMachine], or on [Prune].
func Rewrite(outputs ...*gorgonia.Node) (gorgonia.Nodes, Report, error) {
	return Rewriter{}.Rewrite(outputs...)
}

// Rewriter is [Rewrite] with some rules switched off.
type Rewriter struct{ Without []Rule }

// Rewrite is like the function of that name.
func (w Rewriter) Rewrite(outputs ...*gorgonia.Node) (results gorgonia.Nodes, report Report, err error) {
	defer func() {
		if p := recover(); p != nil { // Gorgonia panics on much that it does not like
			err = fmt.Errorf("%v", p)
		}
		if err != nil {
			results, err = nil, fmt.Errorf("fuse.Rewrite: %w", err)
		}
	}()
	if err := w.check(outputs); err != nil {
		return nil, report, err
	}
	return w.rewrite(outputs)
}

func (w Rewriter) rewrite(outputs gorgonia.Nodes) (gorgonia.Nodes, Report, error) {
	// The patterns must not meet a node that means two things, so those are parted in a pass of their own.
	first := newRewriter(outputs, nil)
	first.findMerged(!slices.Contains(w.Without, Probabilities))
	if len(first.meant) > 0 {
		outputs = first.run()
	}
	r := newRewriter(outputs, slices.DeleteFunc(rules(), func(r rule) bool { return slices.Contains(w.Without, r.name) }))
	results := r.run()
	if err := errors.Join(r.keep(results), r.disarm()); err != nil {
		return nil, nil, err
	}
	r.warn()
	return results, append(first.report, first.aboutOriginals(r.report)...), nil
}

func (w Rewriter) check(outputs gorgonia.Nodes) error {
	for _, name := range w.Without {
		if name != Probabilities && !slices.ContainsFunc(rules(), func(r rule) bool { return r.name == name }) {
			return fmt.Errorf("there is no rule %q", name)
		}
	}
	if len(outputs) == 0 {
		return errors.New("there are no outputs")
	}
	for i, n := range outputs {
		switch {
		case n == nil:
			return fmt.Errorf("output %d is nil", i)
		case n.Graph() == nil || n.Graph() != outputs[0].Graph():
			return fmt.Errorf("output %d (%s) is in no graph, or in another than the first", i, n.Name())
		case n.Type() == nil:
			return fmt.Errorf("output %d is a statement, which has no value", i)
		case n.Deriv() != nil:
			return fmt.Errorf("output %d (%s) has been differentiated; rewrite before gorgonia.Grad", i, n.Name())
		}
	}
	return nil
}
