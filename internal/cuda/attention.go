package cuda

import (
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
	return optionsOf(&c.AttentionArgs) != 0 || c.Scale < leastPositiveScale || c.SharedKeys && c.DOut.Present()
}

const leastPositiveScale = 1e-30

func newAttentionArgs(c *kernel.AttentionGrad) attentionArgs {
	m := &c.Masks
	a := attentionArgs{
		batch: int64(c.Batch), keyBatch: int64(c.KeyBatch()), heads: int64(c.Heads), keyHeads: int64(c.KeyHeads), queries: int64(c.Queries), keys: int64(c.Keys),
		paddedQueries: int64(kernel.RoundUp(c.Queries, attentionSide)), behind: int64(-c.Queries), ahead: int64(c.Keys),
		scale: c.Scale, cap: m.Cap, general: flag(needsGeneralForm(c)), dropout: drawsOf(c.Dropout),
		saved: c.Saved.Device, lse: c.LSE.Device, dLSE: c.DLSE.Device, documents: m.Documents.Spans.Device,
	}
	a.hide, a.add = scoreMaskOf(m.Hide, &c.AttentionArgs), scoreMaskOf(m.Add, &c.AttentionArgs)
	a.bias, a.sinks = scoreMaskOf(m.Bias, &c.AttentionArgs), scoreMaskOf(m.Sinks, &c.AttentionArgs)
	a.q, a.dq = headTensorOf(c.OfQueries(c.Q, c.QStrides)), headTensorOf(c.OfQueries(c.DQ, c.DQStrides))
	a.k, a.dk = headTensorOf(c.OfKeys(c.K, c.KStrides)), headTensorOf(c.OfKeys(c.DK, c.DKStrides))
	a.v, a.dv = headTensorOf(c.OfValues(c.V, c.VStrides)), headTensorOf(c.OfValues(c.DV, c.DVStrides))
	a.out, a.dOut = headTensorOf(c.OfResults(c.Out, c.OutStrides)), headTensorOf(c.OfResults(c.DOut, c.DOutStrides))
	if m.Cap != 0 {
		a.scaleOverCap = c.Scale / m.Cap
	}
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
	p := attentionPass{Device: d, stored: c.Q.Type}
	err := p.prepare(c, true)
	if err == nil && p.plan != nil && p.plan.generation == 9 && d.refusesTMA(p.describe()) {
		err = p.prepare(c, false)
	}
	if err == nil {
		err = p.before.RunOn(d, "")
	}
	if err == nil {
		err = p.run()
	}
	if err != nil {
		return err
	}
	return p.after.RunOn(d, "")
}

// attentionPass is a call with the kernels that serve it, and their scratch memory.
type attentionPass struct {
	*Device
	attentionStaging
	args   attentionArgs
	stored kernel.Type

	plan       *flashPlan // nil for no tensor cores
	maps       headMaps
	copies     []kernel.HeadTensor // of the inputs, in parts, if the plan splits
	finiteKeys kernel.HeadTensor   // for the queries' gradient, if it does not
	pipeline   *pipelineArgs       // nil for the kernels of flash.go
	bias       biasRoom
}

// prepare chooses the kernels, and lays out their memory.
func (p *attentionPass) prepare(c kernel.AttentionGrad, withTMA bool) error {
	p.plan = p.flashPlanFor(&c.AttentionArgs, withTMA)
	return p.cutScratch(func(s *kernel.Scratch) {
		pipelined := p.plan != nil && p.plan.pipelined && pipelinesTake(&c)
		p.attentionStaging = newAttentionStaging(c, s, p.plan != nil)
		p.args, p.pipeline, p.copies, p.finiteKeys = newAttentionArgs(&p.call), nil, nil, kernel.HeadTensor{}
		p.takeRows(s)
		switch {
		case pipelined:
			p.takePipeline(s)
		case p.plan != nil:
			p.takeCopies(s)
		}
		if c.DBias.Present() {
			p.takeBiasRoom(s)
		}
	})
}

func (p *attentionPass) isBackward() bool { return p.call.DOut.Present() }

// takeRows takes what the kernels of a pass hand on about each query.
func (p *attentionPass) takeRows(s *kernel.Scratch) {
	const rowsOfAWarp = 16
	rows, wide := p.args.paddedRows(), p.stored.Compute()
	if p.isBackward() {
		p.args.offsets, p.args.residues = s.Take(wide, 2*rows).Device, s.Take(wide, rows).Device
	} else if p.plan != nil {
		p.args.spoiled = s.Take(kernel.Uint8, rows/rowsOfAWarp).Device
	}
}

func (p *attentionPass) run() error {
	if err := p.splitOperands(); err != nil {
		return err
	}
	if !p.isBackward() {
		return p.forward()
	}
	if err := p.backward(); err != nil || !p.dSinks.Present() {
		return err
	}
	return launch(p.Device, p.step("sinkGrad"), grid{blocks: p.call.Heads, threads: maxThreads}, parameterGradArgs{attention: p.args, grad: p.dSinks.Device})
}

func (p *attentionPass) step(name string) kernelName {
	return kernelOf("attentionsteps", name, p.stored)
}

func (p *attentionPass) forward() (err error) {
	a := p.args.owning(false)
	switch {
	case p.plan == nil:
		return p.launchPlain("forward", a, 1, false)
	case p.pipeline != nil:
		err = p.launchPipelinedForward(a)
	default:
		err = p.launchFlash(p.plan.forward, a)
	}
	if err != nil {
		return err
	}
	g := p.plainGrid(a, 1, false, true)
	g.blocks = min(g.blocks, p.multiprocessors)
	return launch(p.Device, kernelOf("attention", "forwardAgain", p.stored), g, a)
}

// prepareRows fills the offsets, and clears so many turns for each 64 queries.
func (p *attentionPass) prepareRows(turns uint64, turnsEach int) error {
	g := grid{blocks: p.args.paddedRows() / attentionSide, threads: 256}
	return launch(p.Device, p.step("prepareRows"), g, prepareArgs{attention: p.args, turns: turns, turnsEach: int64(turnsEach)})
}

func (p *attentionPass) backward() error {
	if p.pipeline != nil {
		return p.pipelinedBackward()
	}
	c := &p.call
	if err := p.prepareRows(0, 0); err != nil {
		return err
	}
	if c.DK.Present() || c.DV.Present() {
		if err := p.keyGrads(); err != nil {
			return err
		}
	}
	if !c.DQ.Present() && !c.DBias.Present() {
		return nil
	}
	if p.finiteKeys.Present() {
		if err := p.makeKeysFinite(); err != nil {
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
		return p.biasGrad(p.queryGrads)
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
