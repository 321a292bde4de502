// Package linearloss is the cross-entropy of x·Wᵀ + b, made of a back end's
// products and its loss, on tiles of the logits that fit a limit.
package linearloss

import (
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Call is a forward pass, a backward pass, or both. The gradients that are present are computed.
type Call struct {
	kernel.LossParams
	kernel.LossInputs // without the logits
	Sizes             Sizes
	Sharding          kernel.Sharding
	X, W, Bias, State kernel.Buffer
	// Upstream is as for kernel.CrossEntropyGrad. If it is absent, the call
	// fills State, and any gradients are those for Constant.
	Upstream      kernel.Buffer
	Constant      float64
	DX, DW, DBias kernel.Buffer
}

// Procedure is c as a kernel call.
func (c Call) Procedure() kernel.Call {
	products := kernel.MatMul{M: c.Rows, N: c.Sizes.Classes, K: c.Sizes.Hidden, A: c.X}
	for _, result := range []kernel.Buffer{c.State, c.DX, c.DW} {
		if result.Present() {
			products.Batch++
		}
	}
	p := kernel.Procedure{Products: products, Run: func(w kernel.Executor, op string) error {
		return cpu.Backend{}.WithScratch(c.hostBytes(), func(host kernel.Buffer) error { return (&run{Call: c, host: host}).all(w, op) })
	}}
	if c.Sharding == (kernel.Sharding{}) { // an exchange is a procedure, and may want the scratch memory
		p.NewPlanner = func() kernel.Planner { return &run{Call: c, host: kernel.NewHost(kernel.Uint8, c.hostBytes())} }
	}
	return p
}

// hostBytes is room for the labels, and for the numbers of the kept rows.
func (c Call) hostBytes() int { return c.Rows * (kernel.Int64.Size() + kernel.Int32.Size()) }

// AllLogits computes them, in out.
func (c Call) AllLogits(out kernel.Buffer) kernel.Call {
	return kernel.MatMul{Batch: 1, M: c.Rows, N: c.Sizes.Classes, K: c.Sizes.Hidden, TransB: !c.Sizes.ColumnWeights, A: c.X, B: c.W, Bias: c.Bias, C: out}
}

// run is a Call under way, and its kernel.Planner. After an error it makes no more calls.
type run struct {
	Call
	host kernel.Buffer

	ids          kernel.Buffer // of the kept rows, on the host; absent if those are all rows or none
	kept         int
	traversals   []traversal
	scratchBytes int

	backend kernel.Backend
	op      string
	err     error
	traversal
	scratch
}

func (r *run) do(c kernel.Call) {
	if r.err == nil {
		r.err = r.backend.Run(r.op, c)
	}
}

func (r *run) all(w kernel.Executor, op string) error {
	if _, _, err := r.Plan(w); err != nil {
		return err
	}
	r.begin(w, op)
	if r.err != nil {
		return r.err
	}
	r.err = w.WithScratch(r.scratchBytes, func(memory kernel.Buffer) error {
		r.err = r.Load(w, memory)
		r.runTraversals(memory)
		return r.err
	})
	return r.end()
}

// Plan implements kernel.Planner. The calls depend on the number of kept rows, and not on which those are.
func (r *run) Plan(w kernel.Executor) (variant, scratchBytes int, err error) {
	kept, err := r.findKeptRows(w)
	if err != nil {
		return 0, 0, err
	}
	if kept == r.kept && r.scratchBytes > 0 {
		return kept, r.scratchBytes, nil
	}
	r.kept, r.traversals, r.scratchBytes = kept, nil, alignment
	if kept > 0 {
		want := traversal{loss: !r.Upstream.Present(), dx: r.DX.Present(), dw: r.DW.Present() || r.DBias.Present()}
		r.traversals = r.Sizes.plan(want, kept, r.ids.Present(), r.X.Host == nil)
	}
	for _, s := range r.traversals {
		r.scratchBytes = max(r.scratchBytes, r.Sizes.bytes(s, kept, r.ids.Present()))
	}
	return kept, r.scratchBytes, nil
}

// Load implements kernel.Planner. The ids have the same place in every traversal.
func (r *run) Load(w kernel.Executor, memory kernel.Buffer) error {
	if !r.ids.Present() {
		return nil
	}
	return w.Upload(r.Sizes.layOut(&arena{memory: memory}, r.traversals[0], r.kept, true).ids, r.ids)
}

// Run implements kernel.Planner.
func (r *run) Run(b kernel.Backend, op string, memory kernel.Buffer) error {
	r.begin(b, op)
	r.runTraversals(memory)
	return r.end()
}

func (r *run) begin(b kernel.Backend, op string) {
	r.backend, r.op, r.err = b, op, nil
	if !r.Upstream.Present() {
		r.do(kernel.Fill{Dst: r.State})
		r.do(r.Sharding.BeginLoss(r.rowsCall()))
	}
	r.clear(r.DX, r.kept < r.Rows)
	r.clear(r.DW, r.kept == 0)
	r.clear(r.DBias, r.kept == 0)
}

func (r *run) runTraversals(memory kernel.Buffer) {
	for _, r.traversal = range r.traversals {
		r.runTraversal(memory)
	}
}

func (r *run) end() error {
	if !r.Upstream.Present() {
		r.do(r.Sharding.EndLoss(r.rowsCall()))
	}
	return r.err
}

func (r *run) clear(b kernel.Buffer, needed bool) {
	if needed && b.Present() {
		r.do(kernel.Fill{Dst: b})
	}
}

// findKeptRows reads the labels on the host, because the sizes of the products depend on them.
func (r *run) findKeptRows(w kernel.Executor) (kept int, err error) {
	if !r.Labels.Type.IsIndex() {
		return r.Rows, nil
	}
	labels, ids := r.host.Slice(0, r.Labels.Bytes()).As(r.Labels.Type), r.host.From(r.Labels.Bytes()).As(kernel.Int32)
	if err := w.Download(labels, r.Labels); err != nil {
		return 0, err
	}
	for row := range r.Rows {
		label := labels.Index(row)
		if label == r.Ignore {
			continue
		}
		if label < 0 || label >= int64(r.Classes) {
			return 0, kernel.IndexError{Noun: "label", Value: label, Row: row, Choices: r.Classes}
		}
		kernel.Elements[int32](ids)[kept] = int32(row)
		kept++
	}
	r.ids = kernel.Buffer{}
	if kept > 0 && kept < r.Rows {
		r.ids = ids.Slice(0, kept)
	}
	return kept, nil
}

func (r *run) rowsCall() kernel.CrossEntropy {
	c := kernel.CrossEntropy{LossParams: r.LossParams, LossInputs: r.LossInputs, State: r.State, Upstream: r.Constant, Only: kernel.LossRows}
	c.Logits.Type = r.X.Type
	return c
}

func (r *run) runTraversal(memory kernel.Buffer) {
	r.scratch = r.Sizes.layOut(&arena{memory: memory}, r.traversal, r.kept, r.ids.Present())
	if r.traversal.dw && r.DBias.Present() {
		r.do(kernel.Fill{Dst: r.ones, Value: 1})
	}
	if r.Upstream.Present() {
		r.upstream = r.Upstream
	} else if !r.loss {
		r.do(kernel.Fill{Dst: r.upstream, Value: r.Constant})
	}
	for class := 0; class < r.Sizes.Classes; class += r.classes {
		tile := kernel.LossTile{FirstClass: class, Classes: min(r.classes, r.Sizes.Classes-class)}
		for tile.FirstRow = 0; tile.FirstRow < r.kept; tile.FirstRow += r.rows {
			tile.Rows = min(r.rows, r.kept-tile.FirstRow)
			if r.ids.Present() {
				tile.RowIDs = r.scratch.ids.Slice(tile.FirstRow, tile.Rows)
			}
			r.runTile(tile)
		}
	}
}

// rowsOf is count rows of an optional matrix.
func rowsOf(b kernel.Buffer, width, first, count int) kernel.Buffer {
	if !b.Present() {
		return b
	}
	return b.Slice(first*width, count*width)
}

func (r *run) runTile(t kernel.LossTile) {
	hidden := r.Sizes.Hidden
	t.Pitch = t.Classes
	if r.Labels.Type.IsIndex() { // probabilities are packed, and the logits must lie like them
		t.Pitch = pitchOf(t.Classes)
	}
	x, w, logits := rowsOf(r.X, hidden, t.FirstRow, t.Rows), rowsOf(r.W, hidden, t.FirstClass, t.Classes), r.logits.Slice(0, t.Rows*t.Pitch)
	if t.RowIDs.Present() {
		x = r.x.Slice(0, x.Len)
		if t.FirstClass == 0 || t.Rows < r.kept {
			r.do(kernel.Gather{Width: hidden, Table: r.X, IDs: t.RowIDs, Y: x})
		}
	}
	r.do(kernel.MatMul{Batch: 1, M: t.Rows, N: t.Classes, K: hidden, TransB: !r.Sizes.ColumnWeights, A: x, B: w, Bias: rowsOf(r.Bias, 1, t.FirstClass, t.Classes), C: logits, StrideC: t.Pitch})

	loss := r.rowsCall()
	loss.Tile, loss.Logits = t, logits
	if r.traversal.dx || r.traversal.dw {
		loss.DX = logits
	}
	loss.Tile.FirstClass += r.Tile.FirstClass
	if !r.Labels.Type.IsIndex() {
		loss.Labels = rowsOf(r.Labels, t.Classes, t.FirstRow, t.Rows)
	}
	if r.loss {
		r.do(loss)
	} else {
		r.do(kernel.CrossEntropyGrad{LossParams: loss.LossParams, LossInputs: loss.LossInputs, State: r.State, Upstream: r.upstream, DX: logits})
	}

	first, last := t.FirstRow == 0, t.FirstRow+t.Rows == r.kept
	if r.traversal.dw && r.DW.Present() {
		product := kernel.MatMul{M: t.Classes, N: hidden, K: t.Rows, TransA: true, A: logits, StrideA: t.Pitch, B: x}
		if r.Sizes.ColumnWeights {
			product = kernel.MatMul{M: hidden, N: t.Classes, K: t.Rows, TransA: true, A: x, B: logits, StrideB: t.Pitch}
		}
		r.sum(product, r.scratch.dw, rowsOf(r.DW, hidden, t.FirstClass, t.Classes), first, last)
	}
	if r.traversal.dw && r.DBias.Present() {
		product := kernel.MatMul{M: 1, N: t.Classes, K: t.Rows, A: r.ones.Slice(0, t.Rows), B: logits, StrideB: t.Pitch}
		r.sum(product, r.dBias, rowsOf(r.DBias, 1, t.FirstClass, t.Classes), first, last)
	}
	if !r.traversal.dx {
		return
	}
	dx := rowsOf(r.DX, hidden, t.FirstRow, t.Rows)
	if t.RowIDs.Present() {
		dx = x // which no later tile reads, by the time it is written
	}
	last = t.FirstClass+t.Classes == r.Sizes.Classes
	r.sum(kernel.MatMul{M: t.Rows, N: hidden, K: t.Classes, TransB: r.Sizes.ColumnWeights, A: logits, StrideA: t.Pitch, B: w}, r.scratch.dx, dx, t.FirstClass == 0, last)
	if last && t.RowIDs.Present() {
		r.do(kernel.Scatter{Width: hidden, Table: r.DX, IDs: t.RowIDs, Y: dx})
	}
}

// sum adds a product to result, or if there are sums, to those, which are rounded into result at the last.
func (r *run) sum(product kernel.MatMul, sums, result kernel.Buffer, first, last bool) {
	product.Batch, product.Accumulate, product.C = 1, !first, result
	if sums.Present() {
		product.C = sums.Slice(0, result.Len)
	}
	r.do(product)
	if last && sums.Present() {
		r.do(kernel.Cast{Src: product.C, Dst: result})
	}
}
