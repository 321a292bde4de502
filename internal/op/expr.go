package op

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// expr is a formula for one element, as a tree.
type expr struct {
	term kernel.Term // its Args are filled in by compile
	args []expr
}

// A source is a tensor that a formula reads: the operand of that number, or one of these.
const (
	resultSource = -1 - iota
	upstreamSource
)

func element(source int) expr { return expr{term: kernel.Term{Kind: kernel.InputTerm, Func: source}} }

func constant(v float64) expr { return expr{term: kernel.Term{Kind: kernel.ConstantTerm, Value: v}} }

func apply(f kernel.UnaryFunc, x expr) expr {
	return expr{kernel.Term{Kind: kernel.UnaryTerm, Func: int(f)}, []expr{x}}
}

func combine(f kernel.BinaryFunc, a, b expr) expr {
	return expr{kernel.Term{Kind: kernel.BinaryTerm, Func: int(f)}, []expr{a, b}}
}

func activation(f kernel.Activation, args ...expr) expr {
	return expr{kernel.Term{Kind: kernel.ActivationTerm, Func: int(f)}, args}
}

// where is a in the places where condition is not 0, and elsewhere b.
func where(condition, a, b expr) expr {
	return expr{kernel.Term{Kind: kernel.SelectTerm}, []expr{condition, a, b}}
}

func add(a, b expr) expr { return combine(kernel.Add, a, b) }
func sub(a, b expr) expr { return combine(kernel.Sub, a, b) }
func mul(a, b expr) expr { return combine(kernel.Mul, a, b) }
func div(a, b expr) expr { return combine(kernel.Div, a, b) }
func neg(x expr) expr    { return apply(kernel.Neg, x) }

// is reports whether e is just the element of a source.
func (e expr) is(source int) bool { return e.term == element(source).term }

// compile gives straight-line code for some results, in which equal terms are
// computed once. Its inputs are the sources that it reads, and no others.
func compile(results ...expr) (f kernel.Formula, sources []int) {
	var emit func(e expr) int
	emit = func(e expr) int {
		term := e.term
		for i, arg := range e.args {
			term.Args[i] = emit(arg)
		}
		if term.Kind == kernel.InputTerm {
			term.Func = intern(&sources, term.Func)
		}
		return intern(&f.Terms, term)
	}
	for _, e := range results {
		at := emit(e)
		f.Results = append(f.Results, at)
	}
	return f, sources
}

// intern returns the position of v in a list, to which it is added if need be.
func intern[T comparable](list *[]T, v T) int {
	if i := slices.Index(*list, v); i >= 0 {
		return i
	}
	*list = append(*list, v)
	return len(*list) - 1
}

// laidOut is a buffer, and how it lies over the elements of a result.
type laidOut struct {
	kernel.Buffer
	layout kernel.Layout
}

// evaluate sets out to a formula whose sources are the given buffers. It is for a step within a larger op.
func evaluate(out kernel.Buffer, e expr, in ...laidOut) kernel.Call {
	formula, sources := compile(e)
	c := kernel.Map{Formula: formula, Out: []kernel.Buffer{out}}
	for _, source := range sources {
		c.In = append(c.In, in[source].Buffer)
		c.Layouts = append(c.Layouts, in[source].layout)
	}
	return c
}
