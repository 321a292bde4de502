package cuda

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// These are as in the sources that include pipeline.cuh.
const (
	pipelineKeyRows = 128
	warpGroup       = 4 * warp
)

// inSections cuts a launch's heads into equal sections of at most so many.
func (a *attentionArgs) inSections(most int) {
	heads := int(a.headCount)
	a.section = int64(kernel.CeilDiv(heads, kernel.CeilDiv(heads, max(most, 1))))
}

func (p *attentionPass) launchPipelined(source, name string, pieces, groups int, a pipelineArgs) error {
	a.maps = p.maps
	g := grid{blocks: min(pieces, p.multiprocessors), threads: groups * warpGroup, shared: pipelineShared, mayShare: true}
	return launch(p.Device, kernelOf(fmt.Sprintf("%s-%d", source, p.plan.width), name, p.stored), g, a)
}

func (p *attentionPass) launchPipelinedForward(a attentionArgs) error {
	const groups, cached = 2, 16 << 20
	keysAndValues := 2 * int(a.keys) * p.plan.width * p.stored.Size()
	a.inSections(cached / keysAndValues * int(a.heads/a.keyHeads))
	return p.launchPipelined("pipelineforward", "forward", a.blocks(false, groups*attentionSide), groups+1, pipelineArgs{attention: a})
}

func (p *attentionPass) launchPipelinedBackward() error {
	const groups = 4
	turns, sums, err := p.prepareRows(p.plan.width/boxSide, p.args.paddedRows()*p.plan.width*kernel.Float32.Size())
	if err != nil {
		return err
	}
	a := p.args.owning(true)
	// The fewer heads a section has, the more of its blocks wait for their turns.
	const fewest, cached = 16, 32 << 20
	streamed := int(a.paddedQueries*a.heads/a.keyHeads) * p.plan.width * (2*p.stored.Size() + kernel.Float32.Size())
	a.inSections(max(cached/streamed, fewest))
	return p.launchPipelined("pipelinebackward", "backward", a.blocks(true, pipelineKeyRows), groups, pipelineArgs{attention: a, partialSums: sums, turns: turns})
}
