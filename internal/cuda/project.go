package cuda

import (
	"errors"
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

var _ [kernel.MostProjections]projectionArgs = projectArgs{}.part

// project launches the kernel that multiplies, the one that finishes, and any attention.
func (d *Device) project(op string, c kernel.Project) error {
	onTensorCores := d.computeMajor >= 8 && c.X.Type.IsHalf() && d.sharedPerBlock-staticShared >= projectShared && loadsInVectors(c)
	a, tiles := newProjectArgs(c, onTensorCores)
	var attention cachePlan
	if c.Attention != nil {
		attention = d.planCache(op, *c.Attention)
	}
	err := d.cutWorkspace(func(s *kernel.Scratch) {
		wide := c.X.Type.Compute()
		a.partials = s.Take(wide, int(a.splits*a.rows*a.columns)).Device
		a.shrunk = s.Take(wide, int(a.rows*a.parts*a.chunks*a.rank)).Device
		attention.layOut(s)
	})
	if err != nil {
		return err
	}
	// A block of attention has read its queries before any result is written in their place.
	attention.args.q = attention.args.out

	if finished, err := d.multiplyParts(c, a, tiles, onTensorCores); finished || err != nil {
		return err
	}
	if err := d.finishProjections(c, finishArgs{products: a, attention: attention.args}); err != nil || c.Attention == nil {
		return err
	}
	return attention.attend(d)
}

// loadsInVectors reports whether the rows of every factor are whole vectors.
func loadsInVectors(c kernel.Project) bool {
	const vector = 8
	return c.K%vector == 0 && c.X.Device%vectorBytes == 0 && !slices.ContainsFunc(c.Parts, func(p kernel.Projection) bool {
		return c.Transposed && p.N%vector != 0 || (p.Weights.Device|p.Down.Device)%vectorBytes != 0
	})
}

// newProjectArgs cuts the depth so that even a lone row has blocks for all of a large card. Neither the rows nor the card have a say.
func newProjectArgs(c kernel.Project, onTensorCores bool) (a projectArgs, tiles int) {
	const enoughBlocks, shallowest = 132, 256
	a = projectArgs{
		rows: int64(c.Rows), depth: int64(c.K), parts: int64(len(c.Parts)), transposed: flag(c.Transposed), x: c.X.Device,
		rank: int64(c.Rank), chunks: int64(kernel.CeilDiv(c.K, shrinkDepth)), slots: c.Slots.Device,
	}
	for i, p := range c.Parts {
		a.part[i] = projectionArgs{
			columns: int64(p.N), firstColumn: a.columns, firstTile: int64(tiles),
			weights: p.Weights.Device, bias: p.Bias.Device, down: p.Down.Device, up: p.Up.Device, y: p.Y.Device,
		}
		a.columns += int64(p.N)
		tiles += kernel.CeilDiv(p.N, projectColumns)
		if p.Down.Present() {
			a.slotCount = int64(p.Down.Len / (c.Rank * c.K))
		}
	}
	blocks := enoughBlocks
	if !onTensorCores { // that kernel loads less at a time
		blocks *= 4
	}
	depth := max(kernel.CeilDiv(c.K, max(blocks/tiles, 1)), shallowest)
	depth = kernel.RoundUp(depth, stageDepth)
	a.splitDepth, a.splits = int64(depth), int64(kernel.CeilDiv(c.K, depth))
	return a, tiles
}

// kernelFor chooses among the kernels of a source, which take some rows at a time.
func kernelFor(source string, c kernel.Project, choices ...int) (k kernelName, rows int) {
	at, _ := slices.BinarySearch(choices, c.Rows)
	rows, name := choices[min(at, len(choices)-1)], "multiply"
	if c.Transposed {
		name = "multiplyTransposed"
	}
	return kernelOf(source, fmt.Sprint(name, rows), c.X.Type), rows
}

// multiplyParts leaves the partial sums, unless it reports that it has finished them too.
func (d *Device) multiplyParts(c kernel.Project, a projectArgs, tiles int, onTensorCores bool) (finished bool, err error) {
	first := c.Parts[0]
	whole := a.splits == 1 && c.Rank == 0 && !slices.ContainsFunc(c.Parts, func(p kernel.Projection) bool { return p.Bias.Present() })
	if whole && len(c.Parts) == 1 && first.Y.Type == c.X.Type.Compute() {
		finished, a.partials = true, first.Y.Device
	}
	g := grid{blocksY: int(a.splits), threads: projectThreads}
	if !onTensorCores {
		g.blocks = tiles * kernel.CeilDiv(c.Rows, plainRows)
		return finished, launchOverlapping(d, kernelOf("project", "multiplyPlainly", c.X.Type), g, a)
	}
	k, rows := kernelFor("project90", c, 8, 32, 64, 128, 256)
	h := hopperProjectArgs{products: a}
	if d.computeMajor == 9 && !d.refusesTMA(h.describe(c, rows)) {
		if whole && c.Gated.Present() && first.N%finishVector == 0 {
			finished, h.gated, tiles = true, c.Gated.Device, kernel.CeilDiv(first.N, boxSide)
		}
		g := h.plan(d.limits, rows, tiles)
		return finished, launchOverlapping(d, k, g, h)
	}
	k, rows = kernelFor("project80", c, 8, 32, 64, 128)
	g.blocks, g.shared, g.mayShare = tiles*kernel.CeilDiv(c.Rows, rows), projectShared, true
	return finished, launchOverlapping(d, k, g, a)
}

// describe encodes the maps of a product that takes so many rows at a time.
func (h *hopperProjectArgs) describe(c kernel.Project, rows int) error {
	err := h.maps.x.encode(c.X.Device, uint32(rows), []int{c.K, c.Rows, 1}, 2*c.K, 2*c.K*c.Rows)
	for i, p := range c.Parts {
		if c.Transposed {
			err = errors.Join(err, h.maps.weights[i].stack(p.Weights, 1, c.K, p.N, boxSide))
		} else {
			err = errors.Join(err, h.maps.weights[i].stack(p.Weights, 1, p.N, c.K, boxSide))
		}
	}
	return err
}

// plan sets the stages. A block takes most of a multiprocessor, or else the next kernel's blocks would pair up on some and
// leave others idle. But blocks that outnumber them do go in pairs, so that one loads while the other starts or ends.
func (h *hopperProjectArgs) plan(l limits, rows, tiles int) grid {
	const alignment, alone, fewestStages, mostRowsInPairs = 1 << 10, 200 << 10, 3, 128
	a := &h.products
	g := grid{blocks: tiles * kernel.CeilDiv(int(a.rows), rows), blocksY: int(a.splits), threads: hopperProjectThreads, mayShare: true}
	if a.rank > 0 && rows <= mostRowsBesideAdapters {
		g.threads = hopperAdaptedThreads
	}
	ring := alone
	if rows <= mostRowsInPairs && g.blocks*g.blocksY > l.multiprocessors {
		ring = l.sharedPerSM/2 - 4*alignment
	}
	stageBytes := (projectColumns + rows) * stageDepth * kernel.BFloat16.Size()
	stages := min(ring/stageBytes, mostProjectStages, max(int(a.splitDepth)/stageDepth, fewestStages))
	h.stages, g.shared = int64(stages), stages*stageBytes+alignment
	return g
}

func (d *Device) finishProjections(c kernel.Project, f finishArgs) error {
	const fewRows = 8
	width, variant := finishVector, "Vectors"
	if !finishesInVectors(c) {
		width, variant = 1, "Singly"
	}
	name, columns, threads, staged := "finish", c.Columns(), finishThreads, 0
	if c.Rows <= fewRows { // they then still reach many multiprocessors
		threads = 2 * warp
	}
	blockColumns := threads * width
	switch {
	case c.Gated.Present():
		name, columns, f.out = "finishGated", c.Parts[0].N, c.Gated.Device
	case c.Norm != nil:
		name, threads = "finishNormalised", min(kernel.CeilDiv(columns, width*warp)*warp, normaliseThreads)
		blockColumns, staged = columns, 2*columns
		f.setNorm(c.Norm)
	case c.Attention != nil:
		dim := c.Attention.Dim
		name, threads = "finishHeads", max(threads, kernel.CeilDiv(dim, width*warp)*warp)
		blockColumns = threads * width / dim * dim
		f.out, staged = c.Attention.Out.Device, threads*(width+2) // and a float64 for each thread
		f.setHeads(c)
	default:
		f.isWide = flag(c.Parts[0].Y.Type != c.X.Type)
	}
	f.blockColumns = int64(blockColumns)
	g := grid{blocks: c.Rows * kernel.CeilDiv(columns, blockColumns), threads: threads, mayShare: true}
	g.shared = staged * c.X.Type.Compute().Size()
	return launchOverlapping(d, kernelOf("project", name+variant, c.X.Type), g, f)
}

func (f *finishArgs) setNorm(n *kernel.Norm) {
	f.centred, f.epsilon = flag(n.Centred), n.Epsilon
	f.residual, f.sum, f.gain, f.bias, f.out = n.Addends[0].Device, n.X.Device, n.Gain.Device, n.Bias.Device, n.Y.Device
}

func (f *finishArgs) setHeads(c kernel.Project) {
	f.headGains, f.epsilon = [2]uint64{c.HeadNorms.QueryGain.Device, c.HeadNorms.KeyGain.Device}, c.HeadNorms.Epsilon
	if r := c.Rotation; r != nil {
		f.pairs, f.interleaved, f.cosines, f.sines = int64(r.Pairs()), flag(r.Interleaved), r.Cosines.Device, r.Sines.Device
	}
}

// finishesInVectors takes it that the operands are whole values, and so aligned.
func finishesInVectors(c kernel.Project) bool {
	if c.Attention != nil && c.Attention.Dim%finishVector != 0 {
		return false
	}
	return !slices.ContainsFunc(c.Parts, func(p kernel.Projection) bool { return p.N%finishVector != 0 })
}
