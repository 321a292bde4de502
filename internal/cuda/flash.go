package cuda

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// flashShape is as in the sources' FLASH lines.
type flashShape struct {
	name                 string
	groups, step, stages int
}

// flashPlan is the kernels for heads up to some width, on one generation of tensor cores.
type flashPlan struct {
	generation, width  int
	forward, queryGrad flashShape
	keyGrads           []flashShape
}

const flashDimStep = 8

var flashPlans = []flashPlan{
	{9, 64, flashShape{"forward", 2, 128, 2}, flashShape{"queryGrad", 2, 64, 3}, []flashShape{{"keyValueGrad", 1, 64, 3}}},
	{9, 128, flashShape{"forward", 2, 128, 3}, flashShape{"queryGrad", 2, 128, 2}, []flashShape{{"keyValueGrad", 2, 64, 3}}},
	{9, 256, flashShape{"forward", 2, 64, 2}, flashShape{"queryGrad", 1, 64, 2}, []flashShape{{"keyGrad", 1, 64, 2}, {"valueGrad", 1, 64, 2}}},
	{8, 64, flashShape{"forward", 2, 64, 2}, flashShape{"queryGrad", 1, 64, 2}, []flashShape{{"keyValueGrad", 1, 64, 2}}},
	{8, 128, flashShape{"forward", 2, 64, 2}, flashShape{"queryGrad", 1, 64, 2}, []flashShape{{"keyValueGrad", 1, 64, 2}}},
}

// flashPlanFor is nil if no tensor cores serve. The kernels for 9.0 run on nothing newer.
func (l limits) flashPlanFor(c kernel.Attending) *flashPlan {
	for i, p := range flashPlans {
		if c.Q.Type.IsHalf() && c.Dim <= p.width && (l.computeMajor == p.generation || p.generation == 8 && l.computeMajor > 8) {
			return &flashPlans[i]
		}
	}
	return nil
}

func (p *flashPlan) run(d *Device, c kernel.AttentionGrad, a attentionArgs, finiteKeys uint64) error {
	if !c.DOut.Present() {
		return p.launch(d, p.forward, c.Q.Type, a)
	}
	for _, shape := range p.keyGrads {
		if !c.DK.Present() && !c.DV.Present() {
			break
		}
		// The kernels write both, so one that is not wanted goes where the finite keys will.
		both := a
		both.dk, both.dv = cmp.Or(a.dk, finiteKeys), cmp.Or(a.dv, finiteKeys)
		if err := p.launch(d, shape, c.Q.Type, both); err != nil {
			return err
		}
	}
	if !c.DQ.Present() {
		return nil
	}
	a.dk = finiteKeys
	if err := launch(d, kernelOf("attention", "finiteKeys", c.Q.Type), oneEach(c.K.Bytes()/vectorBytes), a); err != nil {
		return err
	}
	a.k = finiteKeys
	return p.launch(d, p.queryGrad, c.Q.Type, a)
}

func (p *flashPlan) launch(d *Device, s flashShape, stored kernel.Type, a attentionArgs) error {
	const alignment, offsetBytes = 1024, 8
	f, rows := flashArgs{attention: a}, s.groups*attentionSide
	owned, ofKeys := 2, s != p.queryGrad
	if s == p.forward {
		owned, ofKeys = 1, false
	}
	if a.general != 0 {
		s.name, s.step = s.name+"General", attentionSide
	}
	if p.generation == 9 {
		describe := func(m *tensorMap, address uint64, heads, length int64) error {
			return m.stack(kernel.Buffer{Device: address}, int(a.batch*heads), int(length), int(a.dim))
		}
		err := errors.Join(describe(&f.q, a.q, a.heads, a.queries), describe(&f.k, a.k, a.keyHeads, a.keys), describe(&f.v, a.v, a.keyHeads, a.keys))
		if err == nil && owned > 1 {
			err = describe(&f.dOut, a.dOut, a.heads, a.queries)
		}
		if err != nil {
			return err
		}
	}
	shared := alignment + (owned*rows+2*s.stages*s.step)*p.width*2 + int(flag(ofKeys))*s.stages*s.step*offsetBytes
	g := grid{blocks: a.blocks(ofKeys, rows), threads: 2 * rows, shared: shared, mayShare: true}
	return launch(d, kernelOf(fmt.Sprintf("flash%d0-%d", p.generation, p.width), s.name, stored), g, f)
}
