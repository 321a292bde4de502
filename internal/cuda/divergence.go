package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// newDivergenceArgs takes the student for q, unless the divergence is KL(student ‖ teacher).
func newDivergenceArgs(c kernel.Divergence) divergenceArgs {
	a := divergenceArgs{
		scale: c.Scale, factor: c.Factor, qShare: 1 - c.Beta, pShare: c.Beta, pSide: 1, isShard: flag(c.Stage == kernel.DivergenceShard),
		ignore: c.Ignore, upstreamStep: flag(c.Upstream.Len > 1), firstRow: int64(c.Tile.FirstRow), rowIDs: c.Tile.RowIDs.Device, labels: indicesOf(c.Labels),
		q: c.Student.Device, p: c.Teacher.Device, qGrad: c.Grad.Device, pGrad: c.TeacherGrad.Device,
		norm: c.Norm.Device, upstream: c.Upstream.Device, loss: c.Loss.Device,
		peaks: c.Stats.Peaks.Device, sums: c.Stats.Sums.Device, means: c.Stats.Means.Device,
	}
	if c.Beta == 1 {
		a.q, a.p, a.qGrad, a.pGrad, a.pSide = a.p, a.q, a.pGrad, a.qGrad, 0
	}
	return a
}

// divergence is up to three passes: for the sums, for a mixture's means, and for the gradients. The last pass
// that gathers also writes the gradient, if only one is wanted.
func (d *Device) divergence(c kernel.Divergence) (err error) {
	mixes, both := kernel.Mixes(c.Beta), c.Grad.Present() && c.TeacherGrad.Present()
	if (mixes || both) && !c.Stats.Peaks.Present() {
		if c.Stats, err = d.statsInWorkspace(c); err != nil {
			return err
		}
	}
	gradients := newDivergenceArgs(c)
	last := gradients
	if both {
		last.qGrad, last.pGrad = 0, 0
	}
	if c.Stage != 0 {
		last.loss = 0
	}
	if c.Stage <= kernel.DivergenceShard {
		sums := last
		if mixes {
			sums.loss, sums.means, sums.qGrad, sums.pGrad = 0, 0, 0, 0
		}
		if err := d.gatherDivergence("sums", c, sums); err != nil {
			return err
		}
	}
	if mixes && (c.Stage == 0 || c.Stage == kernel.DivergenceMeans) {
		if err := d.gatherDivergence("means", c, last); err != nil {
			return err
		}
	}
	if !both && c.Stage != kernel.DivergenceGradients {
		return nil
	}
	k := lineKernel{source: "divergence", name: "klGradients", stored: c.Student.Type, inputs: 2, emits: true}
	if mixes {
		k.name = "mixtureGradients"
	}
	return launchOnLines(d, k, c.Lines, &gradients, &gradients.partition)
}

func gatheringDivergence(pass string, stored kernel.Type, emits bool) lineKernel {
	return lineKernel{source: "divergence", name: pass, stored: stored, inputs: 2, gathers: true, shifts: pass == "sums", emits: emits, shallow: true}
}

// statsInWorkspace puts them after the states that the passes save there.
func (d *Device) statsInWorkspace(c kernel.Divergence) (kernel.DivergenceStats, error) {
	const mostRounds = 2
	parts, wide := 0, c.Student.Type.Compute()
	for _, pass := range []string{"sums", "means"} {
		for _, emits := range []bool{false, true} {
			p, _ := d.plan(c.Lines, gatheringDivergence(pass, c.Student.Type, emits)) // a launch reports any error
			parts = max(parts, int(p.parts))
		}
	}
	states := 0
	if parts > 1 {
		states = mostRounds * c.Count() * parts * stateBytes
	}
	work, err := d.workspace(states + kernel.DivergenceStatsLen(c.Count())*wide.Size())
	if err != nil {
		return kernel.DivergenceStats{}, err
	}
	return kernel.DivergenceStatsIn(work.From(states).As(wide)), nil
}

func (d *Device) gatherDivergence(pass string, c kernel.Divergence, a divergenceArgs) error {
	k := gatheringDivergence(pass, c.Student.Type, a.qGrad|a.pGrad != 0)
	if a.pGrad != 0 {
		k.name += "OfP"
	} else {
		k.name += "OfQ"
	}
	g, partLength, ok := d.rollingGrid(c.Lines, k)
	if !ok {
		return launchOnLines(d, k, c.Lines, &a, &a.partition)
	}
	rolling := kernelOf(k.source, k.name+"Rolling", k.stored)
	blocks, err := d.residentBlocks(rolling, g)
	if err != nil {
		return err
	}
	g.blocks = blocks
	a.partition = partition{
		lines: int64(c.Outer), length: int64(c.Length), pitch: int64(max(c.Length, c.Pitch)),
		team: int64(g.threads), parts: int64(max(g.cluster, 1)), partLength: int64(partLength),
	}
	return launch(d, rolling, g, a)
}

// rollingGrid is for many rows that fit the shared memory of an SM, or of a cluster, once but not twice.
// Only bfloat16 is compiled for the asynchronous copies that this takes.
func (l limits) rollingGrid(lines kernel.Lines, k lineKernel) (g grid, partLength int, ok bool) {
	hasKernel := k.stored == kernel.BFloat16 && k.emits && k.name != "meansOfP"
	suits := lines.Planning == kernel.Planning{} && lines.Outer > l.multiprocessors && (lines.Length|lines.Pitch)%k.width() == 0
	if !hasKernel || !suits {
		return g, 0, false
	}
	mostVectors := min(rollingThreads*rollingBatches*rollingDepth, (l.sharedPerBlock-staticShared)/(k.inputs*vectorBytes)/sector*sector)
	parts := kernel.CeilDiv(lines.Length/k.width(), mostVectors)
	vectors := kernel.RoundUp(kernel.CeilDiv(lines.Length/k.width(), parts), sector)
	g = grid{threads: kernel.RoundUp(kernel.CeilDiv(vectors, rollingBatches*rollingDepth), warp), shared: k.inputs * vectors * vectorBytes, mayShare: true}
	if parts > 1 {
		g.cluster = parts
	}
	return g, vectors * k.width(), parts <= l.largestCluster() && 2*g.shared > l.sharedPerSM
}

func (d *Device) divergenceShards(c kernel.DivergenceShards) error {
	stats := kernel.DivergenceStatsIn(c.Room)
	rows := stats.Peaks.Len / 2
	a := divergenceShardsArgs{
		whole: newDivergenceArgs(kernel.Divergence{Scale: c.Scale, Beta: c.Beta, Labels: c.Labels, Ignore: c.Ignore, Stats: stats, Loss: c.Loss}),
		rows:  int64(rows), mixes: flag(kernel.Mixes(c.Beta)), ownPeaks: c.OwnPeaks().Device,
	}
	name := "rebaseShards"
	if c.Loss.Present() {
		name = "completeShards"
	}
	return launch(d, kernelOf("divergence", name, c.Room.Type), oneEach(rows), a)
}
