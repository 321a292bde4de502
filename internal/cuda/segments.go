package cuda

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

var formKernels = [...]string{byRowMajor: "byRowMajorProduct", byColumnMajor: "byColumnMajorProduct", weightGrad: "weightGradProduct"}

// tiling is one of the sources of the product, with the shape of its tiles.
type tiling struct {
	source                     string
	rows, columns, blocksPerSM int
	// sharers is how many blocks, as a cluster, share a tile, and then take another. It is 0 if each tile has a block of its own.
	sharers int
	grid
}

var (
	plainTiling  = tiling{"segments", 64, 128, 3, 0, grid{threads: 128}}
	mixedTiling  = tiling{"mixed", 64, 128, 3, 0, plainTiling.grid}
	sm80Tiling   = tiling{"sm80", 128, 128, 2, 1, grid{threads: 128, shared: 96 << 10, mayShare: true}}
	sm90Tiling   = tiling{"sm90", 128, 256, 1, 1, grid{threads: 384, shared: 28*boxSide*boxSide*2 + 1024, mayShare: true}}
	pairedTiling = tiling{"sm90", 256, 256, 1, 2, sm90Tiling.grid}
)

func (t tiling) usesTMA() bool { return t.source == sm90Tiling.source }

// tilesAtOnce is how many fill the card.
func (l limits) tilesAtOnce(t tiling) int {
	return l.multiprocessors * t.blocksPerSM / max(t.sharers, 1)
}

// segmentProduct is a product in any of the three forms.
type segmentProduct struct {
	kernel.Segments
	form, k, n int
	a, b, c    kernel.Buffer
}

func (p segmentProduct) weightType() kernel.Type {
	if p.form == weightGrad {
		return p.c.Type
	}
	return p.b.Type
}

// aligned reports whether every row of half elements begins on a vector, as TMA and cp.async need.
func (p segmentProduct) aligned() bool {
	return (p.a.Device|p.b.Device|p.c.Device|uint64(p.k|p.n)*2)%vectorBytes == 0
}

func (d *Device) segmentMatMul(op string, c kernel.SegmentMatMul) error {
	form := byRowMajor
	if c.TransW {
		form = byColumnMajor
	}
	return d.multiplySegments(op, segmentProduct{c.Segments, form, c.K, c.N, c.X, c.W, c.Y})
}

func (d *Device) segmentWeightGrad(op string, c kernel.SegmentWeightGrad) error {
	return d.multiplySegments(op, segmentProduct{c.Segments, weightGrad, c.K, c.N, c.A, c.B, c.DW})
}

// pairedRows is the depth from which two blocks gain by sharing a factor of a weight's gradient. Shallower, writing it takes most of the time.
const pairedRows = 256

func (l limits) tilingFor(p segmentProduct) (tiling, error) {
	// The instructions of sm90 are those of that generation alone.
	has := map[int]bool{0: true, 8: l.computeMajor >= 8, 9: l.computeMajor == 9}
	if !has[p.Generation] {
		return tiling{}, fmt.Errorf("the sm%d0 back end cannot run on a GPU of compute capability %d", p.Generation, l.computeMajor)
	}
	switch {
	case p.a.Type != p.weightType():
		return mixedTiling, nil
	case !p.c.Type.IsHalf() || !has[8]:
		return plainTiling, nil
	case !has[9] || p.Generation == 8 || !p.aligned():
		return sm80Tiling, nil
	case p.form == weightGrad && p.k > sm90Tiling.rows && p.Rows >= pairedRows*min(p.Weights, p.Count()):
		return pairedTiling, nil
	default:
		return sm90Tiling, nil
	}
}

// parts is how many ways a long segment's weight gradient is split, or 0 if it would not help.
func (l limits) parts(p segmentProduct, t tiling) int {
	const shortest, most = 1024, 256 // the first as in segments.cu
	if p.form != weightGrad || p.Rows < shortest {
		return 0
	}
	spare := p.ScratchLimit - kernel.ScheduleBytes(p.Count(), p.Weights)
	tiles := kernel.CeilDiv(p.k, t.rows) * kernel.CeilDiv(p.n, t.columns)
	parts := min(l.tilesAtOnce(t)/tiles, spare/(p.k*p.n*p.c.Type.Compute().Size()), p.Rows/most, most)
	if parts < 2 {
		return 0
	}
	return parts
}

func (d *Device) multiplySegments(op string, p segmentProduct) error {
	t, err := d.tilingFor(p)
	if err != nil {
		return err
	}
	var h hopperArgs
	if t.usesTMA() && d.refusesTMA(h.describe(p)) {
		t = sm80Tiling
	}
	a, err := d.scheduleSegments(op, p, t, d.parts(p, t))
	if err != nil {
		return err
	}
	name, g := kernelOf(t.source, formKernels[p.form], p.weightType()), d.gridFor(p, t, a.schedule)
	if t == sm80Tiling && !p.aligned() {
		name.name += "Unaligned"
	}
	if t == pairedTiling {
		name.name += "Paired"
	}
	if t.usesTMA() {
		h.product = a
		err = launch(d, name, g, h)
	} else {
		err = launch(d, name, g, a)
	}
	if err != nil || a.schedule.parts == 0 {
		return err
	}
	g = oneEach(p.k * p.n)
	g.blocks = min(g.blocks, d.multiprocessors*residentThreads/g.threads)
	return launch(d, kernelOf("segments", "sumPartials", p.c.Type), g, a)
}

// gridFor serves the most tiles that any lengths could give. A block without one returns at once.
func (l limits) gridFor(p segmentProduct, t tiling, s schedule) grid {
	down := p.Rows/t.rows + min(p.Count(), p.Rows)
	if p.form == weightGrad {
		down = (int(s.parts) + p.Weights) * kernel.CeilDiv(p.k, t.rows)
	}
	t.blocks = down * kernel.CeilDiv(p.n, t.columns)
	if t.sharers > 0 {
		t.blocks = t.sharers * min(t.blocks, l.tilesAtOnce(t))
	}
	return t.grid
}

func (p segmentProduct) arguments(s schedule) segmentArgs {
	return segmentArgs{schedule: s, form: int64(p.form), k: int64(p.k), n: int64(p.n), a: p.a.Device, b: p.b.Device, c: p.c.Device}
}

// scheduleSegments lays out the scratch memory, and launches the kernel that checks the segments.
func (d *Device) scheduleSegments(op string, p segmentProduct, t tiling, parts int) (segmentArgs, error) {
	n := p.Count()
	if max(p.Rows, p.k, p.n, n, p.Weights) > math.MaxInt32/2 {
		return segmentArgs{}, fmt.Errorf("a product of %d×%d by %d×%d×%d has a side too long for the GPU", p.Rows, p.k, p.Weights, p.k, p.n)
	}
	a := p.arguments(schedule{})
	err := d.cutWorkspace(func(s *kernel.Scratch) {
		ints := func(count int) uint64 { return s.Take(kernel.Int32, count).Device }
		a.partials = s.Take(p.c.Type.Compute(), parts*p.k*p.n).Device
		a.schedule = schedule{
			segments: int64(n), weights: int64(p.Weights), parts: int64(parts),
			start: ints(n + parts), length: ints(n + parts), next: ints(n + parts),
			weight: ints(n), tilesBefore: ints(n + 1), first: ints(parts + p.Weights), splitWeight: ints(1), tilesTaken: ints(1),
		}
	})
	if err != nil {
		return segmentArgs{}, err
	}
	return a, launch(d, kernelOf("segments", "schedule", kernel.Float32), grid{blocks: 1, threads: threadsFor(n)}, scheduleArgs{
		schedule: a.schedule, bounds: indicesOf(p.Bounds), indices: indicesOf(p.Indices),
		offsets: flag(p.Offsets), rows: int64(p.Rows), tileRows: int64(t.rows), lists: flag(p.form == weightGrad),
		fault: d.faults.address(), lengthCall: d.faults.expect(op, p.LengthError),
		coverCall: d.faults.expect(op, p.CoverError), indexCall: d.faults.expect(op, p.WeightError),
	})
}
