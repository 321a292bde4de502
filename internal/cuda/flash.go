package cuda

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// flashShape is as in the sources' FLASH lines.
type flashShape struct {
	name           string
	groups, stages int
}

// flashPlan is the kernels for heads up to some width, on one generation of tensor cores.
type flashPlan struct {
	source             string
	generation, width  int
	parts              int  // of each element: more than one for float32
	pipelined          bool // those of pipeline.go take most calls, and these have only the general form
	forward, queryGrad flashShape
	keyGrads           []flashShape
}

const flashDimStep = 8

var flashPlans = []flashPlan{
	{"flash90", 9, 64, 1, true, flashShape{"forward", 2, 3}, flashShape{"queryGrad", 2, 3}, []flashShape{{"keyValueGrad", 2, 3}}},
	{"flash90", 9, 128, 1, true, flashShape{"forward", 2, 3}, flashShape{"queryGrad", 2, 3}, []flashShape{{"keyValueGrad", 2, 3}}},
	{"flash90", 9, 256, 1, false, flashShape{"forward", 2, 2}, flashShape{"queryGrad", 1, 2}, []flashShape{{"keyGrad", 1, 2}, {"valueGrad", 1, 2}}},
	{"flashsplit", 9, 64, splitParts, false, flashShape{"forward", 2, 3}, flashShape{"queryGrad", 2, 2}, []flashShape{{"keyValueGrad", 2, 2}}},
	{"flashsplit", 9, 128, splitParts, false, flashShape{"forward", 2, 1}, flashShape{"queryGrad", 1, 1}, []flashShape{{"keyValueGrad", 1, 1}}},
	{"flash80", 8, 64, 1, false, flashShape{"forward", 2, 2}, flashShape{"queryGrad", 1, 2}, []flashShape{{"keyValueGrad", 1, 2}}},
	{"flash80", 8, 128, 1, false, flashShape{"forward", 2, 2}, flashShape{"queryGrad", 1, 2}, []flashShape{{"keyValueGrad", 1, 2}}},
}

// flashPlanFor is nil if no tensor cores serve. The kernels for 9.0 need TMA, and run on nothing newer.
func (l limits) flashPlanFor(c *kernel.AttentionArgs, withTMA bool) *flashPlan {
	for i := range flashPlans {
		p := &flashPlans[i]
		runs := p.generation == 9 && l.computeMajor == 9 && withTMA || p.generation == 8 && l.computeMajor >= 8
		takesType := c.Q.Type.IsHalf() && p.parts == 1 || c.Q.Type == kernel.Float32 && p.parts > 1
		if runs && takesType && max(c.Dim, c.ValueDim) <= p.width && p.mostShared() <= l.sharedPerBlock-staticShared {
			return p
		}
	}
	return nil
}

// ownsKeys reports whether a block of s holds keys and streams the queries.
func (p *flashPlan) ownsKeys(s flashShape) bool { return s != p.forward && s != p.queryGrad }

// shared is the dynamic shared memory of s, as Block in flash.cuh lays it out.
func (p *flashPlan) shared(s flashShape) int {
	const alignment, offsetBytes = 1024, 8
	owned := 2
	if s == p.forward {
		owned = 1
	}
	bytes := alignment + (owned*s.groups+2*s.stages)*attentionSide*p.parts*p.width*2
	if p.ownsKeys(s) {
		bytes += s.stages * attentionSide * offsetBytes
	}
	return bytes
}

// mostShared covers both passes, so that they take the same plan. At width 128
// on 8.0 it is 98 KiB, all that a card of 99 KiB has beside staticShared.
func (p *flashPlan) mostShared() int {
	if p.pipelined {
		return pipelineShared
	}
	most := max(p.shared(p.forward), p.shared(p.queryGrad))
	for _, s := range p.keyGrads {
		most = max(most, p.shared(s))
	}
	return most
}

// inputs are the tensors that kernels load in tiles: q, k, v and in the backward pass dOut.
func (p *attentionPass) inputs() []kernel.HeadTensor {
	c := &p.call
	all := []kernel.HeadTensor{c.OfQueries(c.Q, c.QStrides), c.OfKeys(c.K, c.KStrides), c.OfValues(c.V, c.VStrides)}
	if p.isBackward() {
		all = append(all, c.OfResults(c.DOut, c.DOutStrides))
	}
	return all
}

// The places of k and v among the inputs.
const keyInput, valueInput = 1, 2

// describe encodes the maps of the kernels for 9.0.
func (p *attentionPass) describe() error {
	maps, tensors := [...]*tensorMap{&p.maps.q, &p.maps.k, &p.maps.v, &p.maps.dOut}, p.inputs()
	copy(tensors, p.copies)
	for i, t := range tensors {
		rows := uint32(boxSide)
		if p.pipeline != nil && (i == keyInput || i == valueInput) {
			rows = pipelineKeyRows
		}
		if err := maps[i].heads(t, rows); err != nil {
			return err
		}
	}
	return nil
}

// takeCopies takes room for the parts of every input, or else for keys in which what is hidden cannot spoil the queries' gradient.
func (p *attentionPass) takeCopies(s *kernel.Scratch) {
	packed := func(like kernel.HeadTensor, t kernel.Type, dim int) kernel.HeadTensor {
		like.Dim, like.HeadStrides = dim, kernel.HeadStrides{Batch: like.Heads * like.Length * dim, Head: like.Length * dim, Position: dim}
		like.Buffer = s.Take(t, like.Batches*like.Batch)
		return like
	}
	switch {
	case p.plan.parts > 1:
		for _, t := range p.inputs() {
			p.copies = append(p.copies, packed(t, kernel.BFloat16, p.plan.parts*p.plan.width))
		}
	case p.isBackward():
		p.finiteKeys = packed(p.inputs()[keyInput], p.stored, p.call.Dim)
	}
}

// splitOperands fills the copies, if there are any.
func (p *attentionPass) splitOperands() error {
	for i, parts := range p.copies {
		t := p.inputs()[i]
		a := splitArgs{
			from: headTensorOf(t), to: parts.Device, batch: int64(t.Batches), heads: int64(t.Heads), length: int64(t.Length),
			finite: flag(i == keyInput && p.isBackward()),
		}
		if err := launch(p.Device, p.flashKernel("split"), oneEach(parts.Len/splitParts/flashDimStep), a); err != nil {
			return err
		}
	}
	return nil
}

// makeKeysFinite fills finiteKeys, and puts them in the place of k.
func (p *attentionPass) makeKeysFinite() error {
	a := p.args
	a.dk = headTensorOf(p.finiteKeys)
	p.args.k = a.dk
	if p.plan.generation == 9 {
		if err := p.maps.k.heads(p.finiteKeys, boxSide); err != nil {
			return err
		}
	}
	return launch(p.Device, p.step("finiteKeys"), oneEach(p.finiteKeys.Len/flashDimStep), a)
}

func (p *attentionPass) flashKernel(name string) kernelName {
	return kernelOf(fmt.Sprintf("%s-%d", p.plan.source, p.plan.width), name, p.stored)
}

func (p *attentionPass) launchFlash(s flashShape, a attentionArgs) error {
	name, rows := s.name, s.groups*attentionSide
	if a.general != 0 {
		name += "General"
	}
	g := grid{blocks: a.blocks(p.plan.ownsKeys(s), rows), threads: 2 * rows, shared: p.plan.shared(s), mayShare: true}
	return launch(p.Device, p.flashKernel(name), g, flashArgs{maps: p.maps, attention: a})
}
