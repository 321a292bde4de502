// Package linearloss computes a loss of the logits x·Wᵀ + b of one model or two. It is made of a
// back end's products and its loss, on tiles of the logits that fit a limit.
package linearloss

import (
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// maxHeads is enough for a student and a teacher.
const maxHeads = 2

// Head is a model's last layer, its input, and their gradients. Those that are present are computed.
type Head struct{ X, W, Bias, DX, DW, DBias kernel.Buffer }

// Call is a forward pass, a backward pass, or both.
type Call struct {
	kernel.LossParams
	kernel.LossInputs // without the logits
	Objective         Objective
	Sizes             Sizes
	Sharding          kernel.Sharding
	Heads             []Head
	State             kernel.Buffer
	// Upstream is as for kernel.CrossEntropyGrad. If it is absent, the call
	// fills State, and any gradients are those for Constant.
	Upstream kernel.Buffer
	Constant float64
}

// Objective is what a [Call] makes of the logits: a [CrossEntropy], or a pass of a [Divergence].
type Objective interface {
	// begin and end are the parts of the forward pass that come before and after its tiles.
	begin(r *run)
	end(r *run)
	// evaluate takes a tile of each head's logits, and leaves in their place the gradients that the traversal wants.
	evaluate(r *run, t kernel.LossTile, logits [maxHeads]kernel.Buffer)
}

// Procedure is c as a kernel call.
func (c Call) Procedure() kernel.Call {
	p := kernel.Procedure{Products: c.products(), Run: func(w kernel.Executor, op string) error {
		return cpu.Backend{}.WithScratch(c.hostBytes(), func(host kernel.Buffer) error { return (&run{Call: c, host: host}).all(w, op) })
	}}
	if c.Sharding == (kernel.Sharding{}) { // an exchange is a procedure, and may want the scratch memory
		p.NewPlanner = func() kernel.Planner { return &run{Call: c, host: kernel.NewHost(kernel.Uint8, c.hostBytes())} }
	}
	return p
}

// products has the arithmetic of c, if no row is ignored.
func (c Call) products() kernel.Call {
	products := kernel.MatMul{Batch: 1, M: c.Rows, N: c.Sizes.Classes, A: c.Heads[0].X}
	for i, h := range c.Heads {
		for _, result := range []kernel.Buffer{c.State, h.DX, h.DW} {
			if result.Present() {
				products.K += c.Sizes.Heads[i].Hidden
			}
		}
	}
	return products
}

// hostBytes is room for the labels, and for the numbers of the kept rows.
func (c Call) hostBytes() int { return c.Rows * (kernel.Int64.Size() + kernel.Int32.Size()) }

// AllLogits computes those of the first head, in out.
func (c Call) AllLogits(out kernel.Buffer) kernel.Call {
	h := c.Heads[0]
	return kernel.MatMul{Batch: 1, M: c.Rows, N: c.Sizes.Classes, K: c.Sizes.Heads[0].Hidden, TransB: !c.Sizes.ColumnWeights, A: h.X, B: h.W, Bias: h.Bias, C: out}
}

// wanted is all that the traversals are to give.
func (c Call) wanted() traversal {
	want := traversal{loss: !c.Upstream.Present()}
	for i, h := range c.Heads {
		if h.DX.Present() {
			want.dx |= 1 << i
		}
		if h.DW.Present() || h.DBias.Present() {
			want.dw |= 1 << i
		}
	}
	return want
}

// lenders are the heads that get a gradient of their weights.
func (c Call) lenders() (heads headSet) {
	for i, h := range c.Heads {
		if h.DW.Present() {
			heads |= 1 << i
		}
	}
	return heads
}

// run is a Call under way, and its kernel.Planner. After an error it makes no more calls.
type run struct {
	Call
	host kernel.Buffer

	ids          kernel.Buffer // of the kept rows, on the host; absent if those are all rows or none
	kept         int
	planner      planner
	traversals   []traversal
	tiles        [][]kernel.LossTile // across each traversal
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
	r.kept, r.traversals, r.tiles, r.scratchBytes = kept, nil, nil, kernel.ScratchAlignment
	r.planner = planner{r.Sizes.on(r.Heads[0].X.Host == nil), kept, r.ids.Present()}
	if kept > 0 && r.wanted() != (traversal{}) { // a backward pass may be for the targets alone
		r.traversals = r.planner.plan(r.wanted(), r.lenders())
	}
	for _, w := range r.traversals {
		r.tiles = append(r.tiles, r.planner.tilesAcross(w))
		r.scratchBytes = max(r.scratchBytes, r.planner.bytes(w))
	}
	return kept, r.scratchBytes, nil
}

// Load implements kernel.Planner. The ids have the same place in every traversal.
func (r *run) Load(w kernel.Executor, memory kernel.Buffer) error {
	if !r.ids.Present() || r.traversals == nil {
		return nil
	}
	return w.Upload(r.planner.layOut(&kernel.Scratch{Memory: memory}, r.traversals[0]).ids, r.ids)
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
		r.Objective.begin(r)
	}
	for _, h := range r.Heads {
		r.clear(h.DX, r.kept < r.Rows)
		r.clear(h.DW, r.kept == 0)
		r.clear(h.DBias, r.kept == 0)
	}
}

func (r *run) runTraversals(memory kernel.Buffer) {
	for i := range r.traversals {
		r.traversal = r.traversals[i]
		r.runTraversal(memory, r.tiles[i])
	}
}

func (r *run) end() error {
	if !r.Upstream.Present() {
		r.Objective.end(r)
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

// rowsCall is the cross-entropy's stage for the rows, without a tile.
func (r *run) rowsCall() kernel.CrossEntropy {
	c := kernel.CrossEntropy{LossParams: r.LossParams, LossInputs: r.LossInputs, State: r.State, Upstream: r.Constant, Only: kernel.LossRows}
	c.Logits.Type = r.Sizes.Type
	return c
}

func (r *run) runTraversal(memory kernel.Buffer, across []kernel.LossTile) {
	r.scratch = r.planner.layOut(&kernel.Scratch{Memory: memory}, r.traversal)
	for i, h := range r.Heads {
		if r.dw.has(i) && h.DBias.Present() {
			r.do(kernel.Fill{Dst: r.ones, Value: 1})
		}
	}
	if r.Upstream.Present() {
		r.upstream = r.Upstream
	} else if !r.loss {
		r.do(kernel.Fill{Dst: r.upstream, Value: r.Constant})
	}
	for _, tile := range across {
		for tile.FirstRow = 0; tile.FirstRow < r.kept; tile.FirstRow += r.rows {
			tile.Rows = min(r.rows, r.kept-tile.FirstRow)
			if r.ids.Present() {
				tile.RowIDs = r.scratch.ids.Slice(tile.FirstRow, tile.Rows)
			}
			r.runTile(tile)
		}
	}
}
