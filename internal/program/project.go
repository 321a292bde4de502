package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Project turns each product by a matrix of weights into a kernel.Project, which takes in its adapter, the other products
// of its input, and a gate, a norm or attention after them. It goes by what reads what, and never by the number of rows.
func Project(p Program) Program {
	e := projector{editor: editor{slices.Clone(p), usesOf(p)}, found: map[*Value]*projection{}}
	for i := range p {
		e.noteProjection(i)
	}
	for i := range p { // first, since the norm of a lone head could pass for that of a whole projection
		if c, ok := e.callAt(i).(kernel.CachedAttention); ok {
			e.takeAttention(i, c)
		}
	}
	for i := range p {
		switch c := e.callAt(i).(type) {
		case kernel.Map:
			e.takeGate(i, c)
		case kernel.Norm:
			e.takeNorm(i, c)
		}
	}
	for _, in := range p {
		for _, v := range in.Writes {
			e.takeNeighbours(e.found[v])
		}
	}
	return e.finished()
}

// projection is a product, perhaps with its adapter, that is yet to be replaced.
type projection struct {
	kernel.Project       // of one part
	at             []int // its instructions
}

type projector struct {
	editor
	draft
	found map[*Value]*projection // by their results
}

// callAt is the call of an instruction, on the buffers of the draft.
func (e *projector) callAt(i int) kernel.Call {
	in := e.Program[i]
	if in.Op == nil || in.Ordered {
		return nil
	}
	var buffers []kernel.Buffer
	for _, v := range slices.Concat(in.Reads, in.Writes) {
		buffers = append(buffers, e.buffer(v))
	}
	call := in.Op.Call(buffers[:len(in.Reads):len(in.Reads)], buffers[len(in.Reads):])
	if sequence, ok := call.(kernel.Sequence); ok && len(sequence) == 1 {
		return sequence[0]
	}
	return call
}

// areInputs reports whether no instruction writes any of some buffers. They may be absent.
func (e *projector) areInputs(buffers ...kernel.Buffer) bool {
	return !slices.ContainsFunc(buffers, func(b kernel.Buffer) bool {
		return b.Present() && (e.whole(b) == nil || e.whole(b).Role != Input)
	})
}

// sourceOf is the call that writes all of b, if the instruction at some position is its only reader.
func (e *projector) sourceOf(b kernel.Buffer, reader int) (call kernel.Call, at int) {
	v := e.whole(b)
	at, written := e.writer[v]
	if !written || !e.onlyFor(v, reader) {
		return nil, 0
	}
	return e.callAt(at), at
}

// projectionFor is the projection that gives b in the type of its factors, if the instruction at some position is its only reader.
func (e *projector) projectionFor(b kernel.Buffer, reader int) *projection {
	v := e.whole(b)
	if p := e.found[v]; p != nil && e.onlyFor(v, reader) && b.Type == p.X.Type {
		return p
	}
	return nil
}

func (e *projector) noteProjection(i int) {
	switch c := e.callAt(i).(type) {
	case kernel.MatMul:
		c.A = e.beforeWidening(c.A)
		plain := c.Batch == 1 && !c.TransA && !c.Accumulate && c.Epilogue == nil && c.StrideA|c.StrideB|c.StrideC == 0
		alike := c.A.Type == c.B.Type && (!c.Bias.Present() || c.Bias.Type == c.B.Type)
		if !plain || !alike || !e.areInputs(c.B, c.Bias) || e.whole(c.C) == nil {
			return
		}
		part := kernel.Projection{N: c.N, Weights: c.B, Bias: c.Bias, Y: c.C}
		e.found[e.whole(c.C)] = &projection{kernel.Project{Rows: c.M, K: c.K, Transposed: !c.TransB, X: c.A, Parts: []kernel.Projection{part}}, []int{i}}
	case kernel.LowRank:
		p := e.projectionFor(c.Base, i)
		if p == nil || p.X != c.X || !e.areInputs(c.Down, c.Up, c.Slots) {
			return
		}
		p.Rank, p.Slots, p.at = c.Rank, c.Slots, append(p.at, i)
		p.Parts[0].Down, p.Parts[0].Up, p.Parts[0].Y = c.Down, c.Up, c.Y
		delete(e.found, e.whole(c.Base))
		e.found[e.whole(c.Y)] = p
	}
}

// beforeWidening is what x is a cast of, if that has a half type, and otherwise x.
func (e *projector) beforeWidening(x kernel.Buffer) kernel.Buffer {
	if at, written := e.writer[e.whole(x)]; written {
		if cast, ok := e.callAt(at).(kernel.Cast); ok && cast.Src.Type.IsHalf() && x.Type == kernel.Float32 {
			return cast.Src
		}
	}
	return x
}

// joins reports whether two projections can be parts of one call.
func (p *projection) joins(other *projection) bool {
	sameAdapters := p.Rank == 0 || other.Rank == 0 || p.Rank == other.Rank && p.Slots == other.Slots
	return p != other && p.X == other.X && p.K == other.K && p.Transposed == other.Transposed && p.Parts[0].Y.Type == other.Parts[0].Y.Type && sameAdapters
}

// joined makes one projection of some, if there is one for each and they can share a call.
func joined(parts ...*projection) (all projection, ok bool) {
	if slices.Contains(parts, nil) {
		return all, false
	}
	all = projection{Project: parts[0].Project}
	all.Parts = nil
	for i, p := range parts {
		if slices.ContainsFunc(parts[:i], func(earlier *projection) bool { return !earlier.joins(p) }) {
			return all, false
		}
		if p.Rank > 0 {
			all.Rank, all.Slots = p.Rank, p.Slots
		}
		all.Parts, all.at = append(all.Parts, p.Parts[0]), append(all.at, p.at...)
	}
	return all, true
}

func (e *projector) takeGate(i int, c kernel.Map) {
	gate := c.Terms[len(c.Terms)-1]
	isGate := len(c.Terms) == 3 && len(c.In) == 2 && slices.Equal(c.Results, []int{2}) &&
		gate.Kind == kernel.ActivationTerm && kernel.Activation(gate.Func) == kernel.SwiGLU
	if !isGate || !c.Layouts[0].Packed() || !c.Layouts[1].Packed() || c.Out[0].Type != c.In[0].Type {
		return
	}
	argument := func(n int) *projection { return e.projectionFor(c.In[c.Terms[gate.Args[n]].Func], i) }
	if p, ok := joined(argument(0), argument(1)); ok {
		p.Gated = c.Out[0]
		e.replace(p, " and gate", i)
	}
}

// widestFusedNorm is a row that fits in the shared memory of any GPU twice.
const widestFusedNorm = 7168

func (e *projector) takeNorm(i int, c kernel.Norm) {
	if c.Width > widestFusedNorm || c.X.Type == kernel.Float64 {
		return
	}
	source := e.projectionFor(c.X, i)
	if first, second := c.Addends[0], c.Addends[1]; first.Present() {
		if e.projectionFor(second, i) == nil {
			first, second = second, first
		}
		source, c.Addends = e.projectionFor(second, i), [2]kernel.Buffer{first}
	} else {
		c.X = kernel.Buffer{}
	}
	if p, ok := joined(source); ok && p.Parts[0].N == c.Width {
		p.Norm = &c
		e.replace(p, " and norm", i)
	}
}

// headSteps is the way from a projection to the queries or the keys of attention. Either step may be left out.
type headSteps struct {
	source   *projection
	norm     kernel.Norm
	rotation kernel.Rotate
	at       []int // the steps' instructions
}

// traceHeads goes back from an operand of attention. It leaves no X or Y in the steps.
func (e *projector) traceHeads(b kernel.Buffer, reader int) (h headSteps) {
	call, at := e.sourceOf(b, reader)
	if c, ok := call.(kernel.Rotate); ok {
		b, reader, h.at = c.X, at, append(h.at, at)
		c.X, c.Y = kernel.Buffer{}, kernel.Buffer{}
		h.rotation = c
		call, at = e.sourceOf(b, reader)
	}
	if c, ok := call.(kernel.Norm); ok && c.X.Type != kernel.Float64 {
		b, reader, h.at = c.X, at, append(h.at, at)
		c.X, c.Y = kernel.Buffer{}, kernel.Buffer{}
		h.norm = c
	}
	h.source = e.projectionFor(b, reader)
	return h
}

// suits reports whether a kernel.Project can do the steps for some attention, given those of its queries.
func (h headSteps) suits(c kernel.CachedAttention, queries headSteps) bool {
	r := h.rotation
	byToken := !r.Back && r.Width == c.Dim && r.Sequences == c.Batch && r.Cosines.Len == c.Batch*c.Dim
	byHead := h.norm == kernel.Norm{Width: c.Dim, Epsilon: queries.norm.Epsilon, Gain: h.norm.Gain}
	return r == queries.rotation && (r.Width == 0 || byToken) && h.norm.Width == queries.norm.Width && (h.norm.Width == 0 || byHead)
}

func (e *projector) takeAttention(i int, c kernel.CachedAttention) {
	q, k := e.traceHeads(c.Q, i), e.traceHeads(c.K, i)
	p, ok := joined(q.source, k.source, e.projectionFor(c.V, i))
	if !ok || c.Length != 1 || !e.areInputs(c.Positions, c.Sequences, c.Pages) || !q.suits(c, q) || !k.suits(c, q) {
		return
	}
	c.Q, c.K, c.V = kernel.Buffer{}, kernel.Buffer{}, kernel.Buffer{}
	p.Attention, p.at = &c, slices.Concat(p.at, q.at, k.at)
	p.HeadNorms = kernel.HeadNorms{Epsilon: q.norm.Epsilon, QueryGain: q.norm.Gain, KeyGain: k.norm.Gain}
	if q.rotation.Width > 0 {
		p.Rotation = &q.rotation
	}
	e.replace(p, " and attention", i)
}

// takeNeighbours replaces a projection that nothing has taken in, together with others of the same input.
func (e *projector) takeNeighbours(first *projection) {
	if first == nil {
		return
	}
	parts := []*projection{first}
	for _, at := range e.readers[e.whole(first.X)] {
		other := e.found[e.Program[at].Writes[0]]
		if _, ok := joined(append(slices.Clip(parts), other)...); ok && len(parts) < kernel.MostProjections {
			parts = append(parts, other)
		}
	}
	all, _ := joined(parts...)
	e.replace(all, "", slices.Min(all.at))
}

// replace puts one instruction at a position, in place of the one there and those of p.
// The remark names what takes the projections, and is empty if nothing does.
func (e *projector) replace(p projection, remark string, at int) {
	call, in := p.Project, Instruction{}
	name := NameOf(e.Program[at].Op)
	for i, part := range call.Parts {
		delete(e.found, e.whole(part.Y))
		if remark != "" {
			call.Parts[i].Y = kernel.Buffer{}
		}
	}
	for _, i := range append(p.at, at) {
		in.Nodes = append(in.Nodes, e.Program[i].Nodes...)
		e.set(i, Instruction{})
	}
	withBuffers(call, func(b *kernel.Buffer, written bool) {
		v, _ := e.locate(*b)
		if written {
			in.Writes = append(in.Writes, v)
		} else if !slices.Contains(in.Reads, v) {
			in.Reads = append(in.Reads, v)
		}
	})
	operands := draft{slices.Concat(in.Reads, in.Writes)}
	in.Op = projectOp{name, "project" + remark, withBuffers(call, func(b *kernel.Buffer, _ bool) {
		v, offset := e.locate(*b)
		*b = operands.buffer(v).Slice(offset, b.Len)
	})}
	e.set(at, in)
}

// projectOp is given by its symbolic call.
type projectOp struct {
	name, label string
	call        kernel.Project
}

func (o projectOp) Name() string   { return o.name }
func (o projectOp) String() string { return o.label }

// Call implements Op.
func (o projectOp) Call(reads, writes []kernel.Buffer) kernel.Call {
	operands := slices.Concat(reads, writes)
	return withBuffers(o.call, func(b *kernel.Buffer, _ bool) {
		offset := int(b.Device%(1<<operandShift)) / b.Type.Size()
		*b = operands[b.Device>>operandShift-1].Slice(offset, b.Len)
	})
}

// withBuffers returns a copy of c, in which visit has seen each buffer that is present, and may have changed it.
func withBuffers(c kernel.Project, visit func(b *kernel.Buffer, written bool)) kernel.Project {
	reads, writes := []*kernel.Buffer{&c.X, &c.Slots, &c.HeadNorms.QueryGain, &c.HeadNorms.KeyGain}, []*kernel.Buffer{&c.Gated}
	c.Parts = slices.Clone(c.Parts)
	for i := range c.Parts {
		p := &c.Parts[i]
		reads, writes = append(reads, &p.Weights, &p.Bias, &p.Down, &p.Up), append(writes, &p.Y)
	}
	if c.Norm != nil {
		c.Norm = new(*c.Norm)
		reads, writes = append(reads, &c.Norm.Addends[0], &c.Norm.Gain, &c.Norm.Bias), append(writes, &c.Norm.X, &c.Norm.Y)
	}
	if c.Rotation != nil {
		c.Rotation = new(*c.Rotation)
		reads = append(reads, &c.Rotation.Cosines, &c.Rotation.Sines)
	}
	if c.Attention != nil {
		a := new(*c.Attention)
		c.Attention = a
		reads, writes = append(reads, &a.Cache, &a.Positions, &a.Sequences, &a.Pages, &a.Sinks), append(writes, &a.Out)
	}
	for i, b := range slices.Concat(reads, writes) {
		if b.Present() {
			visit(b, i >= len(reads))
		}
	}
	return c
}
