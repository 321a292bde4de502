package cuda

import (
	"cmp"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// widthFor picks a kernel that takes whole vectors if it can, and tells how many elements it takes at a time.
func widthFor(name string, length int, operands ...kernel.Buffer) (kernelName, int) {
	stored := operands[0].Type
	n := vectorBytes / stored.Size()
	if length%n != 0 || slices.ContainsFunc(operands, func(b kernel.Buffer) bool { return b.Device%vectorBytes != 0 }) {
		return kernelOf("block", name+"Singly", stored), 1
	}
	return kernelOf("block", name+"Vectors", stored), n
}

func newNormArgs(c kernel.Norm) (normArgs, grid) {
	const widestForAWarp = 2048
	a := normArgs{
		rows: int64(c.Rows()), width: int64(c.Width), centred: flag(c.Centred), team: warp, epsilon: c.Epsilon, rescue: c.Rescue(),
		x: c.X.Device, gain: c.Gain.Device, bias: c.Bias.Device, out: c.Y.Device,
	}
	if c.Width <= widestForAWarp {
		return a, oneEach(c.Rows() * warp)
	}
	a.team = defaultThreads
	return a, grid{blocks: c.Rows(), threads: defaultThreads}
}

func (d *Device) norm(c kernel.Norm) error {
	a, g := newNormArgs(c)
	k, _ := widthFor("normalise", c.Width, c.X, c.Y, c.Gain, c.Bias)
	return launch(d, k, g, a)
}

func (d *Device) normGrad(c kernel.NormGrad) error {
	const momentsPerRow = 4
	a, g := newNormArgs(c.Norm)
	k, _ := widthFor("normaliseGrad", c.Width, c.X, c.DY, c.DX, c.Gain)
	partials, n := widthFor("normalisePartials", c.Width, c.X, c.DY)
	columns, perPart := d.cutColumns(c.Rows(), c.Width/n)
	moments, sums, wide := momentsPerRow*c.Rows(), columns.blocksY*c.Width, c.Gain.Type
	return d.WithScratch((moments+2*sums)*wide.Size(), func(scratch kernel.Buffer) error {
		scratch = scratch.As(wide)
		a.dy, a.out, a.rowsPerPart = c.DY.Device, c.DX.Device, int64(perPart)
		a.statistics, a.partials = scratch.Device, scratch.Slice(moments, sums).Device
		err := launch(d, k, g, a)
		if err == nil && (c.DGain.Present() || c.DBias.Present()) {
			err = launch(d, partials, columns, a)
		}
		for i, total := range []kernel.Buffer{c.DGain, c.DBias} {
			if err == nil && total.Present() {
				err = d.sumParts(total, scratch.Slice(moments+i*sums, sums))
			}
		}
		return err
	})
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
	k, n := widthFor("plainPartials", total.Len, x)
	g, perPart := d.cutColumns(x.Len/total.Len, total.Len/n)
	parts, err := d.workspace(g.blocksY * total.Len * x.Type.Compute().Size())
	if err == nil {
		err = launch(d, k, g, normArgs{rows: int64(x.Len / total.Len), width: int64(total.Len), rowsPerPart: int64(perPart), dy: x.Device, partials: parts.Device})
	}
	if err != nil {
		return err
	}
	return d.sumParts(total, parts.As(x.Type.Compute()))
}

// sumParts adds up the rows of parts, which need not be aligned.
func (d *Device) sumParts(total, parts kernel.Buffer) error {
	return launch(d, kernelOf("block", "sumParts", total.Type), grid{blocks: kernel.CeilDiv(total.Len, warp), threads: maxThreads},
		normArgs{rows: int64(parts.Len / total.Len), width: int64(total.Len), partials: parts.Device, out: total.Device})
}

func (d *Device) rotate(c kernel.Rotate) error {
	k, n := widthFor("rotate", c.Width/2, c.X, c.Y, c.Cosines, c.Sines)
	return launch(d, k, oneEach(c.X.Len/2/n), rotateArgs{
		pairs: int64(c.X.Len / 2), half: int64(c.Width / 2), positions: int64(c.Cosines.Len / c.Width), back: flag(c.Back),
		x: c.X.Device, cosines: c.Cosines.Device, sines: c.Sines.Device, y: c.Y.Device,
	})
}

func (d *Device) sumSquares(c kernel.SumSquares) error {
	g := grid{blocks: 2 * d.multiprocessors, threads: maxThreads}
	sums := kernel.NewHost(kernel.Float64, kernel.CeilDiv(len(c.X), mostTensors)*g.blocks)
	partials, err := d.workspace(sums.Bytes())
	if err != nil {
		return err
	}
	next := partials.Device
	for tensors := range slices.Chunk(c.X, mostTensors) {
		a := squaresArgs{count: int64(len(tensors)), scale: cmp.Or(c.Scale, 1), partials: next}
		for i, x := range tensors {
			a.tensors[i], a.lengths[i] = x.Device, int64(x.Len)
		}
		if err := launch(d, kernelOf("block", "sumSquares", c.X[0].Type), g, a); err != nil {
			return err
		}
		next += uint64(g.blocks * kernel.Float64.Size())
	}
	err = d.Download(sums, partials)
	for _, sum := range kernel.Elements[float64](sums) {
		*c.Total += sum
	}
	return err
}
