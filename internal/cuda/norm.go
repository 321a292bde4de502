package cuda

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func newNormArgs(c kernel.Norm) normArgs {
	return normArgs{
		rows: int64(c.Rows()), width: int64(c.Width), centred: flag(c.Centred), epsilon: c.Epsilon, rescue: c.Rescue(), share: 1 / float64(c.Width),
		x: c.X.Device, gain: c.Gain.Device, bias: c.Bias.Device,
	}
}

// rowShare is how the kernels of normregisters.cu share out a row: to a team of threads, with some vectors each.
type rowShare struct{ team, vectors int }

// The kernels for one vector a thread, for two, and so on. The backward pass also keeps sums, and is no faster with more than two.
var (
	normKernels     = []string{"normalise1", "normalise2", "normalise3", "normalise4"}
	normGradKernels = []string{"normaliseGrad1", "normaliseGrad2"}
)

// mostThreads is the largest block that the kernels are compiled for.
func (s rowShare) mostThreads() int {
	return [...]int{1: threadsHolding2, threadsHolding2, threadsHolding3, threadsHolding4}[s.vectors]
}

// shareRow takes the fewest warps that hold a row. It fails if the row does not fit in registers, or would leave much of a warp idle.
func shareRow(width, mostVectors int, operands ...kernel.Buffer) (s rowShare, ok bool) {
	vectors := width * operands[0].Type.Size() / vectorBytes
	if !inVectors(width, operands) || vectors < warp {
		return s, false
	}
	s.team = kernel.CeilDiv(vectors, mostVectors*warp) * warp
	s.vectors = kernel.CeilDiv(vectors, s.team)
	return s, s.team <= s.mostThreads()
}

// generalTeam gives a row to a warp, or if it is long, to a block.
func generalTeam(c kernel.Norm) (team int, g grid) {
	const widestForAWarp = 2048
	if c.Width <= widestForAWarp {
		return warp, oneEach(c.Rows() * warp)
	}
	return defaultThreads, grid{blocks: c.Rows(), threads: defaultThreads}
}

func (d *Device) norm(c kernel.Norm) error {
	a := newNormArgs(c)
	a.out, a.addends = c.Y.Device, [2]uint64{c.Addends[0].Device, c.Addends[1].Device}
	operands := []kernel.Buffer{c.X, c.Y, c.Gain, c.Bias, c.Addends[0], c.Addends[1]}
	share, held := shareRow(c.Width, len(normKernels), operands...)
	if !held {
		team, g := generalTeam(c)
		a.team = int64(team)
		k, _ := widthFor("norm", "normalise", c.Width, operands...)
		return launch(d, k, g, a)
	}
	teams := 1
	if share.team == warp {
		teams = 4
	}
	a.team = int64(share.team)
	g := grid{blocks: kernel.CeilDiv(c.Rows(), teams), threads: teams * share.team}
	return launch(d, kernelOf("normregisters", normKernels[share.vectors-1], c.X.Type), g, a)
}

func (d *Device) normGrad(c kernel.NormGrad) error {
	a := newNormArgs(c.Norm)
	a.dy, a.residual, a.out = c.DY.Device, c.Residual.Device, c.DX.Device
	operands := []kernel.Buffer{c.X, c.DY, c.DX, c.Gain, c.Residual}
	share, held := shareRow(c.Width, len(normGradKernels), operands...)
	if !held {
		return d.generalNormGrad(c, a, operands)
	}
	// One block fills a multiprocessor's registers, and more blocks would only leave more parts to add.
	teams := share.mostThreads() / share.team
	g := grid{blocks: min(kernel.CeilDiv(c.Rows(), teams), d.multiprocessors), threads: teams * share.team}
	partials, err := d.workspace(columnSums * g.blocks * c.Width * c.Gain.Type.Size())
	if err != nil {
		return err
	}
	a.team, a.sumsDX, a.partials = int64(share.team), flag(c.DXSum.Present()), partials.Device
	if err := launch(d, kernelOf("normregisters", normGradKernels[share.vectors-1], c.X.Type), g, a); err != nil {
		return err
	}
	return d.sumParts(c.X.Type, g.blocks, partials, c.DGain, c.DBias, c.DXSum)
}

// generalNormGrad reads x and dy once for dx, and again for the sums of columns.
func (d *Device) generalNormGrad(c kernel.NormGrad, a normArgs, operands []kernel.Buffer) error {
	const momentsPerRow = 4
	team, g := generalTeam(c.Norm)
	k, _ := widthFor("norm", "normaliseGrad", c.Width, operands...)
	sumColumns, n := widthFor("norm", "normalisePartials", c.Width, c.X, c.DY)
	columns, perPart := d.cutColumns(c.Rows(), c.Width/n)
	moments, sums, wide := momentsPerRow*c.Rows(), 2*columns.blocksY*c.Width, c.Gain.Type
	work, err := d.workspace((moments + sums) * wide.Size())
	if err != nil {
		return err
	}
	partials := work.As(wide).Slice(moments, sums)
	a.team, a.rowsPerPart, a.statistics, a.partials = int64(team), int64(perPart), work.Device, partials.Device
	if err := launch(d, k, g, a); err != nil {
		return err
	}
	if c.DGain.Present() || c.DBias.Present() {
		if err := launch(d, sumColumns, columns, a); err != nil {
			return err
		}
		if err := d.sumParts(c.X.Type, columns.blocksY, partials, c.DGain, c.DBias); err != nil {
			return err
		}
	}
	if !c.DXSum.Present() {
		return nil
	}
	return d.reduce(kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: c.Rows(), Inner: c.Width}, X: c.DX, Y: c.DXSum})
}

// cutColumns plans sumColumns.
func (l limits) cutColumns(rows, vectors int) (g grid, rowsPerPart int) {
	const fewestRowsPerPart = 32
	g = grid{blocks: kernel.CeilDiv(vectors, warp), threads: defaultThreads}
	rowsPerPart = max(kernel.CeilDiv(rows, kernel.CeilDiv(4*l.multiprocessors, g.blocks)), fewestRowsPerPart)
	g.blocksY = kernel.CeilDiv(rows, rowsPerPart)
	return g, rowsPerPart
}

// sumRows adds up the rows of a large matrix.
func (d *Device) sumRows(total, x kernel.Buffer) error {
	k, n := widthFor("norm", "plainPartials", total.Len, x)
	rows := x.Len / total.Len
	g, perPart := d.cutColumns(rows, total.Len/n)
	partials, err := d.workspace(g.blocksY * total.Len * x.Type.Compute().Size())
	if err != nil {
		return err
	}
	a := normArgs{rows: int64(rows), width: int64(total.Len), rowsPerPart: int64(perPart), dy: x.Device, partials: partials.Device}
	if err := launch(d, k, g, a); err != nil {
		return err
	}
	return d.sumParts(x.Type, g.blocksY, partials, total)
}

// sumParts finishes the sums of the columns of tensors of one type. partials has some rows for each of the totals, also for those that are absent.
func (d *Device) sumParts(stored kernel.Type, parts int, partials kernel.Buffer, totals ...kernel.Buffer) error {
	first := slices.IndexFunc(totals, kernel.Buffer.Present)
	if first < 0 {
		return nil
	}
	width := totals[first].Len
	a := sumPartsArgs{parts: int64(parts), width: int64(width), partials: partials.Device}
	for i, total := range totals {
		a.totals[i], a.isWide[i] = total.Device, flag(total.Type != stored)
	}
	return launch(d, kernelOf("norm", "sumParts", stored), grid{blocks: kernel.CeilDiv(width, warp), blocksY: len(totals), threads: maxThreads}, a)
}
