package op

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// unary is an elementwise op y = value(x), whose gradient is written with the upstream gradient dy.
// Whichever of x and y the gradient leaves out need not be kept for it.
type unary struct {
	value    func(x expr) expr
	gradient func(x, y, dy expr) expr
}

func (u unary) define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	e := elementwise{operands: []adapter.Operand{x}, shape: x.Shape}
	return e.def(u.value(element(0)), u.gradient(element(0), element(resultSource), element(upstreamSource))), nil
}

// binary is an elementwise op of two operands, which broadcast as in NumPy.
type binary struct {
	value     func(a, b expr) expr
	gradients func(a, b, dy expr) (da, db expr)
	// joint takes both gradients in one pass, for when they read the same tensors.
	joint bool
}

func (f binary) define(in adapter.Operands) (adapter.Def, error) {
	a, aErr := in.Float(0, "a")
	b, bErr := in.Float(1, "b")
	if err := cmp.Or(aErr, bErr); err != nil {
		return adapter.Def{}, err
	}
	return f.defineOn(a, b)
}

func (f binary) defineOn(a, b adapter.Operand) (adapter.Def, error) {
	shape, ok := broadcastShape(a.Shape, b.Shape)
	if !ok || a.Dtype != b.Dtype {
		return adapter.Def{}, fmt.Errorf("%s and %s; want one type, and shapes that broadcast", describe(a), describe(b))
	}
	if _, err := kernel.SizeOf(value.TypeOf(a.Dtype), shape...); err != nil {
		return adapter.Def{}, fmt.Errorf("the result's %w", err)
	}
	e := elementwise{operands: []adapter.Operand{a, b}, shape: shape}
	da, db := f.gradients(element(0), element(1), element(upstreamSource))
	def := e.def(f.value(element(0), element(1)), da, db)
	if f.joint && e.isWhole(0) && e.isWhole(1) {
		def.Joint, def.Grads = true, e.jointGrads(da, db)
	}
	return def, nil
}

// elementwise turns formulas over some operands into kernel calls.
type elementwise struct {
	operands []adapter.Operand
	shape    []int // of the result
}

func (e elementwise) def(result expr, gradients ...expr) adapter.Def {
	forward := e.pass(result)
	def := adapter.Def{
		Dtype: e.operands[0].Dtype, Shape: e.shape, InPlace: e.isWhole(0),
		Forward: func(a adapter.Args) kernel.Call { return forward.call(a, a.Out) },
	}
	for of, gradient := range gradients {
		def.Grads = append(def.Grads, e.grad(of, gradient))
	}
	return def
}

// isWhole reports whether an operand has as many elements as the result.
func (e elementwise) isWhole(operand int) bool {
	return kernel.Product(e.operands[operand].Shape) == kernel.Product(e.shape)
}

func (e elementwise) grad(of int, gradient expr) adapter.Grad {
	p := e.pass(gradient)
	g := p.grad(of)
	sums := sumsTo(e.operands[of].Shape, e.shape)
	whole, isUpstream := e.isWhole(of), gradient.is(upstreamSource)
	switch {
	case whole && isUpstream:
		g.Identity, g.Kernel = slices.Equal(e.operands[of].Shape, e.shape), copyUpstream
	case whole:
		g.Over = adapter.OverUpstream
		g.Kernel = func(a adapter.Args) kernel.Call { return p.call(a, a.Grad) }
	case isUpstream:
		g.Kernel = func(a adapter.Args) kernel.Call { return sums.of(a.Upstream, a.Grad) }
	default:
		g.Kernel = func(a adapter.Args) kernel.Call {
			return sums.ofTerms(func(terms kernel.Buffer) kernel.Call { return p.call(a, terms) }, a.Grad)
		}
	}
	return g
}

func (e elementwise) jointGrads(da, db expr) []adapter.Grad {
	both, first, second := e.pass(da, db), e.pass(da), e.pass(db)
	g := both.grad(0)
	g.Kernel = func(a adapter.Args) kernel.Call {
		switch {
		case !a.Grads[1].Present():
			return first.call(a, a.Grads[0])
		case !a.Grads[0].Present():
			return second.call(a, a.Grads[1])
		default:
			return both.call(a, a.Grads...)
		}
	}
	return gradsOfFirst(2, g)
}

// pass is a kernel.Map without its buffers.
type pass struct {
	formula kernel.Formula
	sources []int
	layouts []kernel.Layout
}

func (e elementwise) pass(results ...expr) (p pass) {
	p.formula, p.sources = compile(results...)
	p.layouts = make([]kernel.Layout, len(p.sources))
	for i, source := range p.sources {
		if source >= 0 && !e.isWhole(source) {
			p.layouts[i] = broadcastLayout(e.operands[source].Shape, e.shape)
		}
	}
	return p
}

// grad is a gradient that reads what p does.
func (p pass) grad(of int) adapter.Grad {
	inputs := slices.DeleteFunc(slices.Sorted(slices.Values(p.sources)), func(source int) bool { return source < 0 })
	return adapter.Grad{Of: of, Inputs: inputs, Output: slices.Contains(p.sources, resultSource)}
}

func (p pass) call(a adapter.Args, out ...kernel.Buffer) kernel.Call {
	in := make([]kernel.Buffer, len(p.sources))
	for i, source := range p.sources {
		switch source {
		case resultSource:
			in[i] = a.Out
		case upstreamSource:
			in[i] = a.Upstream
		default:
			in[i] = a.In[source]
		}
	}
	return kernel.Map{Formula: p.formula, Layouts: p.layouts, In: in, Out: out}
}
