package cuda

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// These are as in the sources that include pipeline.cuh.
const (
	pipelineKeyRows = 128
	warpGroup       = 4 * warp
)

func envInt(name string, or int) int {
	if v, err := strconv.Atoi(os.Getenv(name)); err == nil {
		return v
	}
	return or
}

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
	name, groups := "forward"+os.Getenv("XF"), 2
	if strings.Contains(name, "3") {
		groups = 3
	}
	cached := envInt("XFS", 16) << 20
	a.inSections(cached / (int(a.keys) * p.plan.width * 4) * int(a.heads/a.keyHeads))
	return p.launchPipelined("pipelineforward", name, a.blocks(false, groups*attentionSide), groups+1, pipelineArgs{attention: a})
}

func (p *attentionPass) launchPipelinedBackward() error {
	const groups = 4
	turns, sums, err := p.prepareRows(p.plan.width/boxSide, p.args.paddedRows()*p.plan.width*kernel.Float32.Size())
	if err != nil {
		return err
	}
	a := p.args.owning(true)
	a.inSections(envInt("XBS", max(16, (32<<20)/(int(a.paddedQueries*a.heads/a.keyHeads)*p.plan.width*8))))
	return p.launchPipelined("pipelinebackward", "backward", a.blocks(true, pipelineKeyRows), groups, pipelineArgs{attention: a, partialSums: sums, turns: turns})
}
