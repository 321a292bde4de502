package cuda

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func scoreMaskOf(m kernel.Mask, c *kernel.AttentionArgs) scoreMask {
	stride := func(rows int) int64 { return int64(m.Offset(rows) - m.Start) }
	s := scoreMask{data: m.Device, typ: int64(m.Type), perKey: int64(m.Step)}
	s.perBatch, s.perHead, s.perQuery = stride(c.Heads*c.Queries), stride(c.Queries), stride(1)
	return s
}

// attentionSide is how many rows a warp group owns, or a block without tensor cores.
const attentionSide = 64

func headTensorOf(t kernel.HeadTensor) headTensor {
	return headTensor{data: t.Device, perBatch: int64(t.Batch), perHead: int64(t.Head), perRow: int64(t.Position), dim: int64(t.Dim)}
}

// needsGeneralForm reports whether a pass has more to its scores than a positive scale and bounds.
func needsGeneralForm(c *kernel.AttentionGrad) bool {
	return c.Masks.Hide.Present() || c.Masks.Adds() || c.Masks.Cap != 0 || c.Dropout.Seed.Present() || c.Scale < 1e-30 ||
		c.SharedKeys && c.DOut.Present()
}

func newAttentionArgs(c *kernel.AttentionGrad) attentionArgs {
	m := &c.Masks
	a := attentionArgs{
		batch: int64(c.Batch), keyBatch: int64(c.KeyBatch()), heads: int64(c.Heads), keyHeads: int64(c.KeyHeads), queries: int64(c.Queries), keys: int64(c.Keys),
		paddedQueries: int64(kernel.CeilDiv(c.Queries, attentionSide) * attentionSide), behind: int64(-c.Queries), ahead: int64(c.Keys),
		scale: c.Scale, cap: m.Cap, scaleOverCap: c.Scale / cmp.Or(m.Cap, 1), general: flag(needsGeneralForm(c)), dropout: drawsOf(c.Dropout),
		saved: c.Saved.Device, lse: c.LSE.Device, dLSE: c.DLSE.Device, documents: m.Documents.Spans.Device,
	}
	a.hide, a.add = scoreMaskOf(m.Hide, &c.AttentionArgs), scoreMaskOf(m.Add, &c.AttentionArgs)
	a.bias, a.sinks = scoreMaskOf(m.Bias, &c.AttentionArgs), scoreMaskOf(m.Sinks, &c.AttentionArgs)
	a.q, a.dq = headTensorOf(c.OfQueries(c.Q, c.QStrides)), headTensorOf(c.OfQueries(c.DQ, c.DQStrides))
	a.k, a.dk = headTensorOf(c.OfKeys(c.K, c.KStrides)), headTensorOf(c.OfKeys(c.DK, c.DKStrides))
	a.v, a.dv = headTensorOf(c.OfValues(c.V, c.VStrides)), headTensorOf(c.OfValues(c.DV, c.DVStrides))
	a.out, a.dOut = headTensorOf(c.OfResults(c.Out, c.OutStrides)), headTensorOf(c.OfResults(c.DOut, c.DOutStrides))
	if m.Queries > 0 {
		a.ahead = min(a.ahead, int64(m.Diagonal))
	}
	if m.Window.Queries > 0 {
		a.behind = max(a.behind, int64(m.Window.Diagonal))
	}
	if m.Documents.Rows < c.Rows() {
		a.documentsPerBatch = a.keys
	}
	return a
}

// owning is a for a launch over all heads of keys, or of queries.
func (a attentionArgs) owning(keys bool) attentionArgs {
	const section = 8
	a.headCount, a.section = a.batch*a.heads, section
	if keys {
		a.headCount = a.keyBatch * a.keyHeads
	}
	return a
}

// blocks is how many it takes to own the launch's queries, or its keys.
func (a *attentionArgs) blocks(ofKeys bool, rows int) int {
	if ofKeys {
		return int(a.headCount) * kernel.CeilDiv(int(a.keys), rows)
	}
	return int(a.headCount) * kernel.CeilDiv(int(a.queries), rows)
}

// paddedRows counts the padded queries of all heads.
func (a *attentionArgs) paddedRows() int { return int(a.batch * a.heads * a.paddedQueries) }

// attention is the backward pass if c has DOut, and otherwise the forward pass.
func (d *Device) attention(c kernel.AttentionGrad) error {
	const most = math.MaxInt32 / 4
	if max(c.Queries, c.Keys, c.Batch*c.Heads*kernel.CeilDiv(max(c.Queries, c.Keys), attentionSide)) > most {
		return fmt.Errorf("there are %d queries, %d keys and %d heads in all; a GPU takes at most %d of each, and as many tiles of %d rows",
			c.Queries, c.Keys, c.Batch*c.Heads, most, attentionSide)
	}
	onTensorCores := d.flashPlanFor(&c.AttentionArgs, true) != nil
	sizing := newAttentionStaging(c, kernel.Buffer{}, onTensorCores)
	if sizing.bytes == 0 {
		return d.attend(&sizing)
	}
	return d.WithScratch(sizing.bytes, func(scratch kernel.Buffer) error {
		s := newAttentionStaging(c, scratch, onTensorCores)
		if err := s.before.RunOn(d, ""); err != nil {
			return err
		}
		if err := d.attend(&s); err != nil {
			return err
		}
		return s.after.RunOn(d, "")
	})
}

// attentionPass is a call with the kernels that serve it.
type attentionPass struct {
	*Device
	args   attentionArgs
	stored kernel.Type
	plan   *flashPlan // nil for no tensor cores
	maps   headMaps
}

func (d *Device) attend(s *attentionStaging) error {
	c := &s.call
	p := attentionPass{Device: d, args: newAttentionArgs(c), stored: c.Q.Type, plan: d.flashPlanFor(&c.AttentionArgs, true)}
	keyRows := uint32(boxSide)
	if p.isPipelined() {
		keyRows = pipelineKeyRows
	}
	if p.plan != nil && p.plan.generation == 9 && d.refusesTMA(p.maps.describe(c, keyRows)) {
		p.plan = d.flashPlanFor(&c.AttentionArgs, false)
	}
	if !c.DOut.Present() {
		return p.forward()
	}
	if err := p.backward(c, s); err != nil || !c.DSinks.Present() {
		return err
	}
	return launch(d, p.step("sinkGrad"), grid{blocks: c.Heads, threads: maxThreads}, parameterGradArgs{attention: p.args, grad: s.dSinks.Device})
}

func (p *attentionPass) step(name string) kernelName {
	return kernelOf("attentionsteps", name, p.stored)
}

func (p *attentionPass) isPipelined() bool {
	return p.plan != nil && p.plan.pipelined && p.args.general == 0
}

func (p *attentionPass) forward() error {
	a := p.args.owning(false)
	if p.plan == nil {
		return p.launchPlain("forward", a, 1, false)
	}
	const rowsEach = 16
	spoiled, err := p.workspace(a.paddedRows() / rowsEach)
	if err != nil {
		return err
	}
	a.spoiled = spoiled.Device
	if p.isPipelined() {
		err = p.launchPipelinedForward(a)
	} else {
		err = p.launchFlash(p.plan.forward, a)
	}
	if err != nil {
		return err
	}
	g := p.plainGrid(a, 1, false, true)
	g.blocks = min(g.blocks, p.multiprocessors)
	return launch(p.Device, kernelOf("attention", "forwardAgain", p.stored), g, a)
}

// prepareRows fills the offsets, and clears so many turns for each 64 queries. It returns their address, and that of so many bytes to work in.
func (p *attentionPass) prepareRows(turnsEach, bytes int) (turns, room uint64, err error) {
	const threads = 256
	tiles := p.args.paddedRows() / attentionSide
	offsetBytes := 2 * p.args.paddedRows() * p.stored.Compute().Size()
	work, err := p.grow(&p.attentionWork, offsetBytes+bytes+tiles*turnsEach*kernel.Int32.Size())
	if err != nil {
		return 0, 0, err
	}
	p.args.offsets, room = work.Device, work.Device+uint64(offsetBytes)
	turns = room + uint64(bytes)
	a := prepareArgs{attention: p.args, turns: turns, turnsEach: int64(turnsEach)}
	return turns, room, launch(p.Device, p.step("prepareRows"), grid{blocks: tiles, threads: threads}, a)
}

func (p *attentionPass) backward(c *kernel.AttentionGrad, s *attentionStaging) error {
	if p.isPipelined() {
		return p.launchPipelinedBackward()
	}
	finiteKeys := c.OfKeys(kernel.Buffer{Type: p.stored, Len: c.KeyBatch() * c.KeyHeads * c.Keys * c.Dim}, kernel.HeadStrides{})
	_, room, err := p.prepareRows(0, finiteKeys.Bytes()*int(flag(p.plan != nil)))
	if err != nil {
		return err
	}
	finiteKeys.Device = room
	if c.DK.Present() || c.DV.Present() {
		if err := p.keyGrads(); err != nil {
			return err
		}
	}
	if !c.DQ.Present() && !c.DBias.Present() {
		return nil
	}
	if p.plan != nil {
		if err := p.takeFiniteKeys(finiteKeys); err != nil {
			return err
		}
	}
	// A cap's slope is part of the queries' gradient and not of the bias's, so one launch cannot give both.
	if c.DQ.Present() && (!c.DBias.Present() || c.Masks.Cap != 0) {
		if err := p.queryGrads(p.args.owning(false)); err != nil {
			return err
		}
		p.args.dq.data = 0
	}
	if c.DBias.Present() {
		return p.queryAndBiasGrads(s.bias)
	}
	return nil
}

func (p *attentionPass) keyGrads() error {
	a := p.args.owning(true)
	if p.plan == nil {
		return p.launchPlain("keyValueGrad", a, 2, true)
	}
	for _, shape := range p.plan.keyGrads {
		if err := p.launchFlash(shape, a); err != nil {
			return err
		}
	}
	return nil
}

func (p *attentionPass) queryGrads(a attentionArgs) error {
	if p.plan == nil {
		return p.launchPlain("queryGrad", a, 2, false)
	}
	return p.launchFlash(p.plan.queryGrad, a)
}

// plainGrid is for a kernel without tensor cores, which holds so many tiles of its own rows.
func (p *attentionPass) plainGrid(a attentionArgs, owned int, ofKeys, shortSteps bool) grid {
	const sliceBytes, threads = 256, 128
	size := p.stored.Compute().Size()
	step := sliceBytes / size >> flag(shortSteps)
	return grid{
		blocks: a.blocks(ofKeys, attentionSide), blocksY: kernel.CeilDiv(int(max(a.q.dim, a.v.dim))*size, sliceBytes), threads: threads,
		shared: attentionSide*((3+step)*size+vectorBytes) + (2*step+owned*attentionSide)*(sliceBytes+vectorBytes), mayShare: true,
	}
}

func (p *attentionPass) launchPlain(name string, a attentionArgs, owned int, ofKeys bool) error {
	g := p.plainGrid(a, owned, ofKeys, false)
	if p.computeMajor < 9 || 2*g.shared > p.sharedPerSM {
		name, g = name+"InShortSteps", p.plainGrid(a, owned, ofKeys, true)
	}
	return launch(p.Device, kernelOf("attention", name, p.stored), g, a)
}
