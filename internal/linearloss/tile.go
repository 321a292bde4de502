package linearloss

import "github.com/fusegrad/fusegrad/internal/kernel"

// rowsOf is count rows of an optional matrix.
func rowsOf(b kernel.Buffer, width, first, count int) kernel.Buffer {
	if !b.Present() {
		return b
	}
	return b.Slice(first*width, count*width)
}

func (r *run) runTile(t kernel.LossTile) {
	if r.Labels.Type.IsFloat() { // probabilities are packed, and the logits must lie like them
		t.Pitch = t.Classes
	}
	isStashed := r.byClasses && t.FirstClass < r.stash.classes()
	var logits [maxHeads]kernel.Buffer
	for i := range r.Heads {
		r.tileOf(i, t).gather()
		if !isStashed {
			logits[i] = r.tileOf(i, t).project()
		}
	}
	if !isStashed {
		r.Objective.evaluate(r, t, logits)
	}
	for i := range r.Heads {
		h := r.tileOf(i, t)
		if r.stash.heads.has(i) && isStashed {
			h.logits = h.fromStash()
		} else if r.stash.heads.has(i) && !r.byClasses {
			h.addToStash()
		}
		if r.dw.has(i) {
			h.addWeightGradients()
		}
		if r.dx.has(i) {
			h.addInputGradient()
		}
	}
}

// gradientIn is where a head's gradient of its logits goes, if the traversal wants it.
func (r *run) gradientIn(logits [maxHeads]kernel.Buffer, head int) kernel.Buffer {
	if !(r.dx | r.dw | r.stash.heads).has(head) {
		return kernel.Buffer{}
	}
	return logits[head]
}

// headTile is one head's part in a tile.
type headTile struct {
	kernel.LossTile
	Head
	r            *run
	head, hidden int
	x, w, logits kernel.Buffer
	sums         gradientSums
}

func (r *run) tileOf(head int, t kernel.LossTile) headTile {
	memory := &r.heads[head]
	h := headTile{LossTile: t, Head: r.Heads[head], r: r, head: head, hidden: r.Sizes.Heads[head].Hidden, sums: memory.sums}
	h.x, h.w = rowsOf(h.X, h.hidden, t.FirstRow, t.Rows), rowsOf(h.W, h.hidden, t.FirstClass, t.Classes)
	h.logits = memory.logits.Slice(0, min(t.Rows*t.Pitch, memory.logits.Len)) // a stashed tile may be wider
	if t.RowIDs.Present() {
		h.x = memory.x.Slice(0, h.x.Len)
	}
	return h
}

// gather fetches the kept rows of x, unless the tile before had the same.
func (h headTile) gather() {
	if h.RowIDs.Present() && (h.FirstClass == 0 || h.Rows < h.r.kept) {
		h.r.do(kernel.Gather{Width: h.hidden, Table: h.X, IDs: h.RowIDs, Y: h.x, Valid: true})
	}
}

// project computes the logits.
func (h headTile) project() kernel.Buffer {
	r := h.r
	r.do(kernel.MatMul{
		Batch: 1, M: h.Rows, N: h.Classes, K: h.hidden, TransB: !r.Sizes.ColumnWeights,
		A: h.x, B: h.w, Bias: rowsOf(h.Bias, 1, h.FirstClass, h.Classes), C: h.logits, StrideC: h.Pitch,
	})
	return h.logits
}

func (h headTile) addWeightGradients() {
	r := h.r
	first, last := h.FirstRow == 0, h.FirstRow+h.Rows == r.kept
	if h.DW.Present() {
		product := kernel.MatMul{M: h.Classes, N: h.hidden, K: h.Rows, TransA: true, A: h.logits, StrideA: h.Pitch, B: h.x}
		if r.Sizes.ColumnWeights {
			product = kernel.MatMul{M: h.hidden, N: h.Classes, K: h.Rows, TransA: true, A: h.x, B: h.logits, StrideB: h.Pitch}
		}
		inGradient := h.sums.inGradient
		if inGradient > 0 {
			own := product
			own.M, product.M, product.A = inGradient, h.Classes-inGradient, h.logits.From(inGradient)
			r.sum(own, kernel.Buffer{}, h.sumsInGradient(0, inGradient), first, last)
		}
		if inGradient > 0 && last {
			h.roundInPlace()
		}
		r.sum(product, h.sums.dw, rowsOf(h.DW, h.hidden, h.FirstClass+inGradient, h.Classes-inGradient), first, last)
	}
	if h.DBias.Present() {
		product := kernel.MatMul{M: 1, N: h.Classes, K: h.Rows, A: r.ones.Slice(0, h.Rows), B: h.logits, StrideB: h.Pitch}
		r.sum(product, h.sums.dBias, rowsOf(h.DBias, 1, h.FirstClass, h.Classes), first, last)
	}
}

func (h headTile) sumsInGradient(firstClass, classes int) kernel.Buffer {
	return rowsOf(h.DW.As(kernel.Float32), h.hidden, 1+firstClass, classes)
}

// roundInPlace rounds the sums that lie in the weights' gradient. Each step writes only where earlier ones have read, or in the gap.
func (h headTile) roundInPlace() {
	for done := 0; done < h.sums.inGradient; done = 2*done + 2 {
		classes := min(done+2, h.sums.inGradient-done)
		h.r.do(kernel.Cast{Src: h.sumsInGradient(done, classes), Dst: rowsOf(h.DW, h.hidden, done, classes)})
	}
}

func (h headTile) addInputGradient() {
	r, dx := h.r, rowsOf(h.DX, h.hidden, h.FirstRow, h.Rows)
	if h.RowIDs.Present() {
		dx = h.x // which no later tile reads, by the time it is written
	}
	first, last := h.FirstClass == 0, h.FirstClass+h.Classes == r.Sizes.Classes
	product := kernel.MatMul{M: h.Rows, N: h.hidden, K: h.Classes, TransB: r.Sizes.ColumnWeights, A: h.logits, StrideA: h.Pitch, B: h.w}
	r.sum(product, h.sums.dx, dx, first, last)
	if last && h.RowIDs.Present() {
		r.do(kernel.Scatter{Width: h.hidden, Table: h.DX, IDs: h.RowIDs, Y: dx})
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
