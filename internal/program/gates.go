package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// fuseGates moves SwiGLU into the products that give its operands, and its gradient into the product that gives
// the upstream one, where the back end takes that. It comes before Fuse, while those Maps do nothing else.
func fuseGates(p Program, fuser kernel.Fuser) Program {
	e := editor{slices.Clone(p), usesOf(p)}
	for i, in := range p {
		var d draft
		call, sums := e.gated(&d, i)
		if call == nil {
			call, sums = e.gatedGrad(&d, i)
		}
		if call == nil || !fuser.Takes(call) {
			continue
		}
		var replaced []Instruction
		for _, v := range sums {
			replaced = append(replaced, e.Program[e.writer[v]])
			e.set(e.writer[v], Instruction{})
		}
		e.set(i, d.instruction(call, " with "+in.Op.String(), append(replaced, in)...))
	}
	return e.finished()
}

// gated gives the call that does the work of the instruction at i and of the sums that it reads, or nil.
func (e editor) gated(d *draft, i int) (call kernel.Call, sums []*Value) {
	in := e.Program[i]
	y, operands := in.activation(kernel.SwiGLU)
	if y == nil || len(in.Writes) != 1 || operands[0] == operands[1] {
		return nil, nil
	}
	gate, gateOK := e.sumFor(d, operands[0], i)
	up, upOK := e.sumFor(d, operands[1], i)
	if !gateOK || !upOK || gate.M != up.M || gate.N != up.N || gate.TransB != up.TransB || gate.Terms[0].A != up.Terms[0].A {
		return nil, nil
	}
	return kernel.GatedProducts{Gate: gate, Up: up, Y: d.buffer(y)}, operands
}

// gatedGrad is like gated.
func (e editor) gatedGrad(d *draft, i int) (call kernel.Call, sums []*Value) {
	in := e.Program[i]
	dGate, operands := in.activation(kernel.SwiGLUGrad)
	dUp, ofUp := in.activation(kernel.SwiGLU)
	if dGate == nil || dUp == nil || len(in.Writes) != 2 {
		return nil, nil
	}
	gate, up, dy := operands[0], operands[1], operands[2]
	upstream, ok := e.sumFor(d, dy, i)
	if !ok || upstream.C.Present() || upstream.Bias.Present() || dy == gate || dy == up || !slices.Equal(ofUp, []*Value{gate, dy}) {
		return nil, nil
	}
	return kernel.GatedProductsGrad{Upstream: upstream, Gate: d.buffer(gate), Up: d.buffer(up), DGate: d.buffer(dGate), DUp: d.buffer(dUp)}, []*Value{dy}
}

// activation finds a write of a Map that is f of whole values of its own type, and those values.
func (in Instruction) activation(f kernel.Activation) (write *Value, operands []*Value) {
	m, isMap := in.Op.(Map)
	if !isMap {
		return nil, nil
	}
	output := slices.IndexFunc(m.Results, func(at int) bool { return m.Terms[at].Kind == kernel.ActivationTerm && m.Terms[at].Func == int(f) })
	if output < 0 {
		return nil, nil
	}
	write, term := in.Writes[output], m.Terms[m.Results[output]]
	for _, at := range term.Args[:term.Arity()] {
		v := in.wholeInput(at, write)
		if v == nil {
			return nil, nil
		}
		operands = append(operands, v)
	}
	return write, operands
}

// wholeInput is the value that a term of a Map reads, if it reads all of one that has the type and the length of another.
func (in Instruction) wholeInput(term int, like *Value) *Value {
	m := in.Op.(Map)
	t := m.Terms[term]
	if t.Kind != kernel.InputTerm || !m.Views[t.Func].plain() || in.Reads[t.Func].Type != like.Type || in.Reads[t.Func].Len() != like.Len() {
		return nil
	}
	return in.Reads[t.Func]
}

// sumFor describes the product or the sum of products that writes v, if it can wait until its reader at i.
// It has no C if nothing else needs v.
func (e editor) sumFor(d *draft, v *Value, i int) (sum kernel.ProductSum, ok bool) {
	at, written := e.writer[v]
	if !written || e.readers[v][0] != i {
		return sum, false
	}
	if p, isProduct := e.Program[at].asProduct(); isProduct {
		sum = kernel.ProductSum{M: p.M, N: p.N, TransB: p.TransB, Bias: d.buffer(p.bias), C: d.buffer(v)}
		sum.Terms = []kernel.Factors{{K: p.K, A: d.buffer(p.a), B: d.buffer(p.b)}}
		ok = p.isUniform() && !p.TransA
	} else {
		sum, ok = d.callOf(e.Program[at]).(kernel.ProductSum)
	}
	if e.onlyFor(v, i) {
		sum.C = kernel.Buffer{}
	}
	return sum, ok
}
