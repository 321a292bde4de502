package cuda

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// These are as in the sources that include pipeline.cuh.
const (
	pipelineKeyRows = maskTileKeys
	warpGroup       = 4 * warp
)

// The options that go score by score, as in pipeline.cuh.
const (
	hiding = 1 << iota
	adding
	capping
	dropping
)

// pipelineForm is a kernel that takes some options.
type pipelineForm struct {
	suffix  string
	options int64
}

// pipelineForms are those of EACH_FORM, the fastest first.
var pipelineForms = []pipelineForm{
	{"", 0}, {"Masked", hiding}, {"Added", hiding | adding}, {"Capped", hiding | capping},
	{"Dropped", hiding | dropping}, {"General", hiding | adding | capping | dropping},
}

func optionsOf(c *kernel.AttentionArgs) int64 {
	m := &c.Masks
	return flag(m.Hide.Present())*hiding | flag(m.Adds())*adding | flag(m.Cap != 0)*capping | flag(c.Dropout.Seed.Present())*dropping
}

// mostPipelineBytes bounds what the pipelines hold in proportion to the scores: the tiles of a mask, or the gradient of the scores.
const mostPipelineBytes = 1 << 30

// pipelinesTake gives both passes one answer if anything is added to the scores, since they must round those sums alike.
func pipelinesTake(c *kernel.AttentionGrad) bool {
	m, group := &c.Masks, c.Heads/c.KeyHeads
	switch {
	case c.Scale < leastPositiveScale:
	case c.SharedKeys && (c.DOut.Present() || m.Adds()):
	case m.Bias.Present() && m.Cap != 0: // their dScore has the cap's slope, and the bias's gradient has not
	case m.Bias.Present() && group > 1 && group*c.Queries*c.Keys*kernel.Float32.Size() > mostPipelineBytes:
	default:
		visible, terms := masksInTiles(&c.AttentionArgs, false)
		return visible.bytes()+terms.bytes() <= mostPipelineBytes
	}
	return false
}

func (p *attentionPass) takePipeline(s *kernel.Scratch) {
	p.pipeline = new(pipelineArgs)
	visible, terms := masksInTiles(&p.call.AttentionArgs, p.isBackward())
	p.pipeline.visible, p.pipeline.terms = visible.take(s), terms.take(s)
	if rows := p.args.paddedRows(); p.isBackward() {
		p.pipeline.partialSums = s.Take(kernel.Float32, rows*p.plan.width).Device
		p.pipeline.turns = s.Take(kernel.Int32, rows/attentionSide*p.plan.width/boxSide).Device
		p.pipeline.visible.hiddenBefore = s.Take(kernel.Int32, visible.count()).Device
	}
}

// inSections cuts a launch's heads into equal sections of at most so many.
func (a *attentionArgs) inSections(most int) {
	heads := int(a.headCount)
	a.section = int64(kernel.EvenParts(heads, max(most, 1), 1))
}

func (p *attentionPass) form() pipelineForm {
	wanted := optionsOf(&p.call.AttentionArgs)
	return pipelineForms[slices.IndexFunc(pipelineForms, func(f pipelineForm) bool { return f.options&wanted == wanted })]
}

func (p *attentionPass) launchPipelined(name string, pieces, groups int, a attentionArgs) error {
	args := *p.pipeline
	args.maps, args.attention = p.maps, a
	g := grid{blocks: min(pieces, p.multiprocessors), threads: groups * warpGroup, shared: pipelineShared, mayShare: true}
	return launch(p.Device, kernelOf(fmt.Sprintf("pipeline%s-%d", name, p.plan.width), name+p.form().suffix, p.stored), g, args)
}

func (p *attentionPass) launchPipelinedForward(a attentionArgs) error {
	const groups, cached = 2, 16 << 20
	if err := p.tileMasks("Forward"); err != nil {
		return err
	}
	keysAndValues := 2 * int(a.keys) * p.plan.width * p.stored.Size()
	a.inSections(cached / keysAndValues * int(a.heads/a.keyHeads))
	return p.launchPipelined("forward", a.blocks(false, groups*attentionSide), groups+1, a)
}

func (p *attentionPass) pipelinedBackward() error {
	if err := p.prepareRows(p.pipeline.turns, p.plan.width/boxSide); err != nil {
		return err
	}
	if err := p.tileMasks("Backward"); err != nil {
		return err
	}
	if tiles := p.pipeline.visible; tiles.rows > 1 {
		if err := launch(p.Device, kernelOf("masktiles", "countHidden", p.stored), oneEach(tiles.count()/int(tiles.rows)), tiles); err != nil {
			return err
		}
	}
	if p.call.DBias.Present() {
		return p.biasGrad(p.launchPipelinedBackward)
	}
	return p.launchPipelinedBackward(p.args.owning(false))
}

// launchPipelinedBackward takes some heads of queries, which are all that read some heads of keys.
func (p *attentionPass) launchPipelinedBackward(a attentionArgs) error {
	const groups = 4
	group := a.heads / a.keyHeads
	a.firstHead, a.headCount = a.firstHead/group, a.headCount/group
	// The fewer heads a section has, the more of its blocks wait for their turns.
	const fewest, cached = 16, 32 << 20
	streamed := int(a.paddedQueries*group) * p.plan.width * (2*p.stored.Size() + kernel.Float32.Size())
	a.inSections(max(cached/streamed, fewest))
	return p.launchPipelined("backward", a.blocks(true, pipelineKeyRows), groups, a)
}
