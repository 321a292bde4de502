package cuda

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

var formKernels = [...]string{byRowMajor: "byRowMajorProduct", byColumnMajor: "byColumnMajorProduct", weightGrad: "weightGradProduct"}

// tiling is one of the three sources of the product, with the shape of its tiles.
type tiling struct {
	source                     string
	rows, columns, blocksPerSM int
	grid
}

var (
	plainTiling = tiling{"segments", 64, 128, 3, grid{threads: 128}}
	sm80Tiling  = tiling{"sm80", 128, 128, 2, grid{threads: 256, shared: 4 * 128 * 72 * 2, mayShare: true}}
	sm90Tiling  = tiling{"sm90", 128, 256, 1, grid{threads: 288, shared: 28*boxSide*boxSide*2 + 1024, mayShare: true}}
)

// segmentProduct is a product in any of the three forms.
type segmentProduct struct {
	kernel.Segments
	form, k, n int
	a, b, c    kernel.Buffer
}

func (d *Device) segmentMatMul(op string, c kernel.SegmentMatMul) error {
	if c.W.Type != c.X.Type {
		return mixedProduct(c.X, c.W, c.Y)
	}
	form := byRowMajor
	if c.TransW {
		form = byColumnMajor
	}
	return d.multiplySegments(op, segmentProduct{c.Segments, form, c.K, c.N, c.X, c.W, c.Y})
}

func (d *Device) segmentWeightGrad(op string, c kernel.SegmentWeightGrad) error {
	if c.DW.Type != c.A.Type {
		return mixedProduct(c.A, c.B, c.DW)
	}
	return d.multiplySegments(op, segmentProduct{c.Segments, weightGrad, c.K, c.N, c.A, c.B, c.DW})
}

func (l limits) tilingFor(p segmentProduct) (tiling, error) {
	// The instructions of sm90 are those of that generation alone.
	has := map[int]bool{0: true, 8: l.computeMajor >= 8, 9: l.computeMajor == 9}
	if !has[p.Generation] {
		return tiling{}, fmt.Errorf("the sm%d0 back end cannot run on a GPU of compute capability %d", p.Generation, l.computeMajor)
	}
	// TMA takes only rows that begin on a vector.
	aligned := (p.a.Device|p.b.Device|p.c.Device|uint64(p.k|p.n)*2)%vectorBytes == 0
	switch {
	case !p.c.Type.IsHalf() || !has[8]:
		return plainTiling, nil
	case has[9] && p.Generation != 8 && aligned:
		return sm90Tiling, nil
	default:
		return sm80Tiling, nil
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
	parts := min(l.multiprocessors*t.blocksPerSM/tiles, spare/(p.k*p.n*p.c.Type.Compute().Size()), p.Rows/most, most)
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
	if max(p.Rows, p.k, p.n, p.Count(), p.Weights) > math.MaxInt32/2 {
		return fmt.Errorf("a product of %d×%d by %d×%d×%d has a side too long for the GPU", p.Rows, p.k, p.Weights, p.k, p.n)
	}
	var h hopperArgs
	if t == sm90Tiling && d.refusesTMA(h.describe(p)) {
		t = sm80Tiling
	}
	a, err := d.scheduleSegments(op, p, t)
	if err != nil {
		return err
	}
	// The most tiles that any lengths could give. A block without one returns at once.
	down := p.Rows/t.rows + min(p.Count(), p.Rows)
	if p.form == weightGrad {
		down = (int(a.schedule.parts) + p.Weights) * kernel.CeilDiv(p.k, t.rows)
	}
	t.blocks = down * kernel.CeilDiv(p.n, t.columns)
	name := kernelOf(t.source, formKernels[p.form], p.c.Type)
	if t.source != sm90Tiling.source {
		err = launch(d, name, t.grid, a)
	} else {
		t.blocks, h.product = min(t.blocks, d.multiprocessors), a
		err = launch(d, name, t.grid, h)
	}
	if err != nil || a.schedule.parts == 0 {
		return err
	}
	return launch(d, kernelOf("segments", "sumPartials", p.c.Type), oneEach(p.k*p.n), a)
}

// scheduleSegments lays out the scratch memory, and launches the kernel that checks the segments.
func (d *Device) scheduleSegments(op string, p segmentProduct, t tiling) (segmentArgs, error) {
	n, parts := p.Count(), d.parts(p, t)
	partialBytes := parts * p.k * p.n * p.c.Type.Compute().Size()
	work, err := d.workspace(partialBytes + kernel.ScheduleBytes(n, p.Weights))
	if err != nil {
		return segmentArgs{}, err
	}
	free := work.Device + uint64(partialBytes)
	ints := func(count int) uint64 {
		free += uint64(4 * count)
		return free - uint64(4*count)
	}
	s := schedule{
		segments: int64(n), weights: int64(p.Weights), parts: int64(parts),
		start: ints(n + parts), length: ints(n + parts), next: ints(n + parts),
		weight: ints(n), tilesBefore: ints(n + 1), first: ints(parts + p.Weights), splitWeight: ints(1),
	}
	err = launch(d, kernelOf("segments", "schedule", kernel.Float32), grid{blocks: 1, threads: min(kernel.CeilDiv(n, warp)*warp, maxThreads)}, scheduleArgs{
		schedule: s, bounds: indicesOf(p.Bounds), indices: indicesOf(p.Indices),
		offsets: flag(p.Offsets), rows: int64(p.Rows), tileRows: int64(t.rows), lists: flag(p.form == weightGrad),
		fault: d.faults.address(), lengthCall: d.faults.expect(op, p.LengthError),
		coverCall: d.faults.expect(op, p.CoverError), indexCall: d.faults.expect(op, p.WeightError),
	})
	return segmentArgs{
		schedule: s, form: int64(p.form), k: int64(p.k), n: int64(p.n),
		a: p.a.Device, b: p.b.Device, c: p.c.Device, partials: work.Device,
	}, err
}

func (d *Device) route(c kernel.Route) error {
	a := routeArgs{
		tokens: int64(c.Tokens), experts: int64(c.Experts), k: int64(c.K), scores: c.Scores.Device,
		expert: c.Expert.Device, choice: c.Choice.Device, slot: c.Slot.Device, token: c.Token.Device, load: c.Load.Device,
	}
	err := launch(d, kernelOf("route", "choose", c.Scores.Type), oneEach(c.Tokens), a)
	if err != nil || !c.Slot.Present() {
		return err
	}
	return launch(d, kernelOf("route", "order", c.Scores.Type), grid{blocks: c.Experts, threads: maxThreads}, a)
}
