package cuda

import (
	"cmp"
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

// flashPlanFor is nil if no tensor cores serve. The kernels for 9.0 need TMA, and run on nothing newer.
func (l limits) flashPlanFor(c kernel.AttentionArgs, withTMA bool) *flashPlan {
	for i := range flashPlans {
		p := &flashPlans[i]
		runs := p.generation == 9 && l.computeMajor == 9 && withTMA || p.generation == 8 && l.computeMajor >= 8
		if runs && c.Q.Type.IsHalf() && c.Dim <= p.width && p.mostShared() <= l.sharedPerBlock-staticShared {
			return p
		}
	}
	return nil
}

// ownsKeys reports whether a block of s holds keys and streams the queries.
func (p *flashPlan) ownsKeys(s flashShape) bool { return s != p.forward && s != p.queryGrad }

// shared is the dynamic shared memory of s, as Block in flash.cuh lays it out, for a step of so many rows.
func (p *flashPlan) shared(s flashShape, step int) int {
	const alignment, offsetBytes = 1024, 8
	owned := 2
	if s == p.forward {
		owned = 1
	}
	bytes := alignment + (owned*s.groups*attentionSide+2*s.stages*step)*p.width*2
	if p.ownsKeys(s) {
		bytes += s.stages * step * offsetBytes
	}
	return bytes
}

// mostShared covers both passes, so that they take the same plan. At width 128
// on 8.0 it is 98 KiB, all that a card of 99 KiB has beside staticShared.
func (p *flashPlan) mostShared() int {
	most := max(p.shared(p.forward, p.forward.step), p.shared(p.queryGrad, p.queryGrad.step))
	for _, s := range p.keyGrads {
		most = max(most, p.shared(s, s.step))
	}
	return most
}

// flashMaps describe the operands to the kernels for 9.0. The others ignore them.
type flashMaps struct {
	q, dOut          tensorMap
	k, v, finiteKeys keyMaps
}

// keyMaps describe keys or values for steps of one box's side, and of two.
type keyMaps struct{ short, tall tensorMap }

func (m *keyMaps) describe(t kernel.HeadTensor) error {
	return cmp.Or(m.short.heads(t, boxSide), m.tall.heads(t, 2*boxSide))
}

// describe encodes every map of a pass before its first launch, so that a refusal leaves nothing half done.
func (m *flashMaps) describe(c kernel.AttentionGrad, finiteKeys kernel.HeadTensor) error {
	err := cmp.Or(m.q.heads(c.OfQueries(c.Q, c.QStrides), boxSide), m.k.describe(c.OfKeys(c.K, c.KStrides)), m.v.describe(c.OfKeys(c.V, c.VStrides)))
	if err == nil && c.DOut.Present() {
		err = cmp.Or(m.dOut.heads(c.OfQueries(c.DOut, c.DOutStrides), boxSide), m.finiteKeys.describe(finiteKeys))
	}
	return err
}

func (p *flashPlan) run(d *Device, c kernel.AttentionGrad, a attentionArgs, maps flashMaps, finiteKeys headTensor) error {
	if !c.DOut.Present() {
		return p.launch(d, p.forward, c.Q.Type, a, maps)
	}
	for _, shape := range p.keyGrads {
		if !c.DK.Present() && !c.DV.Present() {
			break
		}
		// The kernels write both, so one that is not wanted goes where the finite keys will.
		both := a
		if !c.DK.Present() {
			both.dk = finiteKeys
		}
		if !c.DV.Present() {
			both.dv = finiteKeys
		}
		if err := p.launch(d, shape, c.Q.Type, both, maps); err != nil {
			return err
		}
	}
	if !c.DQ.Present() {
		return nil
	}
	a.dk = finiteKeys
	if err := launch(d, kernelOf("attention", "finiteKeys", c.Q.Type), oneEach(c.Batch*c.KeyHeads*c.Keys*c.Dim/flashDimStep), a); err != nil {
		return err
	}
	a.k, maps.k = finiteKeys, maps.finiteKeys
	return p.launch(d, p.queryGrad, c.Q.Type, a, maps)
}

func (p *flashPlan) launch(d *Device, s flashShape, stored kernel.Type, a attentionArgs, maps flashMaps) error {
	name, step, rows := s.name, s.step, s.groups*attentionSide
	if a.general != 0 {
		name, step = name+"General", attentionSide
	}
	g := grid{blocks: a.blocks(p.ownsKeys(s), rows), threads: 2 * rows, shared: p.shared(s, step), mayShare: true}
	f := flashArgs{q: maps.q, k: maps.k.short, v: maps.v.short, dOut: maps.dOut, attention: a}
	if step == 2*boxSide { // only kernels that stream the keys take such steps
		f.k, f.v = maps.k.tall, maps.v.tall
	}
	return launch(d, kernelOf(fmt.Sprintf("flash%d0-%d", p.generation, p.width), name, stored), g, f)
}
