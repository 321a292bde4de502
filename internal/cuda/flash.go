package cuda

import (
	"cmp"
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
	generation, width  int
	pipelined          bool // those of pipeline.go take all but the general form
	forward, queryGrad flashShape
	keyGrads           []flashShape
}

const flashDimStep = 8

var flashPlans = []flashPlan{
	{9, 64, true, flashShape{"forward", 2, 3}, flashShape{"queryGrad", 2, 3}, []flashShape{{"keyValueGrad", 2, 3}}},
	{9, 128, true, flashShape{"forward", 2, 3}, flashShape{"queryGrad", 2, 3}, []flashShape{{"keyValueGrad", 2, 3}}},
	{9, 256, false, flashShape{"forward", 2, 2}, flashShape{"queryGrad", 1, 2}, []flashShape{{"keyGrad", 1, 2}, {"valueGrad", 1, 2}}},
	{8, 64, false, flashShape{"forward", 2, 2}, flashShape{"queryGrad", 1, 2}, []flashShape{{"keyValueGrad", 1, 2}}},
	{8, 128, false, flashShape{"forward", 2, 2}, flashShape{"queryGrad", 1, 2}, []flashShape{{"keyValueGrad", 1, 2}}},
}

// flashPlanFor is nil if no tensor cores serve. The kernels for 9.0 need TMA, and run on nothing newer.
func (l limits) flashPlanFor(c *kernel.AttentionArgs, withTMA bool) *flashPlan {
	for i := range flashPlans {
		p := &flashPlans[i]
		runs := p.generation == 9 && l.computeMajor == 9 && withTMA || p.generation == 8 && l.computeMajor >= 8
		if runs && c.Q.Type.IsHalf() && max(c.Dim, c.ValueDim) <= p.width && p.mostShared() <= l.sharedPerBlock-staticShared {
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
	bytes := alignment + (owned*s.groups+2*s.stages)*attentionSide*p.width*2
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

// describe encodes the maps of the kernels for 9.0, with keys and values in boxes of so many rows.
func (m *headMaps) describe(c *kernel.AttentionGrad, keyRows uint32) error {
	err := cmp.Or(m.q.heads(c.OfQueries(c.Q, c.QStrides), boxSide), m.k.heads(c.OfKeys(c.K, c.KStrides), keyRows), m.v.heads(c.OfValues(c.V, c.VStrides), keyRows))
	if err == nil && c.DOut.Present() {
		err = m.dOut.heads(c.OfResults(c.DOut, c.DOutStrides), boxSide)
	}
	return err
}

// takeFiniteKeys puts a copy of k in its place, in which what is hidden cannot spoil the queries' gradient.
func (p *attentionPass) takeFiniteKeys(copied kernel.HeadTensor) error {
	a := p.args
	a.dk = headTensorOf(copied)
	p.args.k = a.dk
	if p.plan.generation == 9 {
		if err := p.maps.k.heads(copied, boxSide); err != nil {
			return err
		}
	}
	return launch(p.Device, p.step("finiteKeys"), oneEach(copied.Len/flashDimStep), a)
}

func (p *attentionPass) launchFlash(s flashShape, a attentionArgs) error {
	name, rows := s.name, s.groups*attentionSide
	if a.general != 0 {
		name += "General"
	}
	g := grid{blocks: a.blocks(p.plan.ownsKeys(s), rows), threads: 2 * rows, shared: p.plan.shared(s), mayShare: true}
	source := fmt.Sprintf("flash%d0-%d", p.plan.generation, p.plan.width)
	return launch(p.Device, kernelOf(source, name, p.stored), g, flashArgs{maps: p.maps, attention: a})
}
