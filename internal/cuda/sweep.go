package cuda

import (
	"math/bits"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// sweepArgs mirrors Sweep in sweep.cuh.
type sweepArgs struct {
	lines, length, inner int64
	team                 int64
	parts, partLength    int64
	stashed              int64
	saves, merges        int64
	states               uint64
}

// As in sweep.cuh.
const (
	vectorBytes  = 16
	rowDepth     = 4
	columnDepth  = 8
	stateBytes   = 48
	staticShared = 1 << 10 // bounds what a row kernel declares for its reductions
)

const (
	// maxBatches bounds a thread's running sum, and so its error; longer lines are cut into parts.
	maxBatches = 32
	// residentThreads is how many threads of these kernels an SM holds, at 64 registers each.
	residentThreads = 1024
	// stashingTeam leaves room for two blocks on an SM, so that one loads while the other reduces.
	stashingTeam  = 512
	columnTeam    = 16
	columnThreads = 512
)

// sweepKernel describes a kernel built on sweep.cuh.
type sweepKernel struct {
	source, name   string
	stored         kernel.Type
	inputs         int
	gathers, emits bool
}

type sweepPlan struct {
	sweepArgs
	grid
}

func ceilPow2(n int) int { return 1 << bits.Len(uint(n-1)) }

// cut divides lines into parts of at least one batch each: enough to fill the
// card, and to keep each part within maxBatches.
func (l limits) cut(lines kernel.Lines, batchLength, linesAtOnce int) (parts, partLength int) {
	batches := ceilDiv(lines.Length, batchLength)
	parts = ceilDiv(batches, maxBatches)
	if spare := linesAtOnce / lines.Count(); spare > 1 && batches > 2 {
		parts = max(parts, min(batches, spare))
	}
	partLength = ceilDiv(batches, parts) * batchLength
	return ceilDiv(lines.Length, partLength), partLength
}

func (l limits) planColumns(lines kernel.Lines) sweepPlan {
	team := min(columnTeam, ceilPow2(ceilDiv(lines.Length, columnDepth)))
	if lines.Count() < warp { // too few lines for a warp to lie across
		team = min(columnThreads/ceilPow2(lines.Count()), ceilPow2(ceilDiv(lines.Length, columnDepth)))
	}
	across := columnThreads / team
	parts, partLength := l.cut(lines, team*columnDepth, l.multiprocessors*residentThreads/team)
	return sweepPlan{
		sweepArgs{team: int64(team), parts: int64(parts), partLength: int64(partLength)},
		grid{blocks: ceilDiv(lines.Count(), across) * parts, threads: columnThreads},
	}
}

func (l limits) planRows(lines kernel.Lines, k sweepKernel) sweepPlan {
	width := vectorBytes / k.stored.Size()
	slack := 0
	if lines.Length%width != 0 { // rows then begin within a vector
		slack = width - 1
	}
	vectors := ceilDiv(lines.Length+slack, width)
	if vectors <= warp*rowDepth {
		const sector = 8 // threads, whose vectors fill a cache line
		team := max(ceilPow2(ceilDiv(vectors, rowDepth)), min(ceilPow2(vectors), sector))
		const threads = 128
		return sweepPlan{
			sweepArgs{team: int64(team), parts: 1, partLength: int64(lines.Length)},
			grid{blocks: ceilDiv(lines.Outer*team, threads), threads: threads, mayShare: true},
		}
	}

	limit := stashingTeam
	if !k.gathers || !k.emits || 2*lines.Outer <= l.multiprocessors {
		limit = defaultThreads
	}
	parts, partLength := l.cut(lines, limit*rowDepth*width, l.multiprocessors*residentThreads/limit)
	if !k.gathers { // nothing ties a row together, so no block need be slower than another
		partLength = limit * rowDepth * width
		parts = ceilDiv(lines.Length, partLength)
	}
	vectors = ceilDiv(min(partLength, lines.Length)+slack, width)
	batches := ceilDiv(vectors, limit*rowDepth)
	team := ceilDiv(vectors, batches*rowDepth*warp) * warp
	p := sweepPlan{
		sweepArgs{team: int64(team), parts: int64(parts), partLength: int64(partLength)},
		grid{blocks: lines.Outer * parts, threads: team, mayShare: true},
	}
	if k.gathers && k.emits && parts == 1 {
		const reserved = 1 << 10 // by the driver, for each block
		budget := min(l.sharedPerBlock, l.sharedPerSM/(residentThreads/limit)-reserved) - staticShared
		perBatch := team * rowDepth * vectorBytes * k.inputs
		p.stashed = int64(min(batches-1, budget/perBatch))
		p.shared = int(p.stashed) * perBatch
	}
	return p
}

// sweep launches k over lines. plan is the field of args that receives the plan.
func sweep[Args any](d *Device, k sweepKernel, lines kernel.Lines, args *Args, plan *sweepArgs) error {
	p, name := sweepPlan{}, k.name
	if lines.Inner > 1 {
		p, name = d.planColumns(lines), name+"Columns"
	} else {
		p, name = d.planRows(lines, k), name+"Rows"
	}
	p.lines, p.length, p.inner = int64(lines.Count()), int64(lines.Length), int64(lines.Inner)
	function := kernelOf(k.source, name, k.stored)
	if k.gathers && p.parts > 1 {
		if err := d.reserveStates(lines.Count() * int(p.parts) * stateBytes); err != nil {
			return err
		}
		p.states = d.states.Device
		*plan = p.sweepArgs
		plan.saves = 1
		if err := launch(d, function, p.grid, *args); err != nil {
			return err
		}
		if p.merges = p.parts; !k.emits {
			p.blocks, p.parts = p.blocks/int(p.parts), 1
		}
	}
	*plan = p.sweepArgs
	return launch(d, function, p.grid, *args)
}

func (d *Device) reserveStates(bytes int) (err error) {
	if d.states.Len >= bytes {
		return nil
	}
	if d.states.Present() {
		if err := d.Free(d.states); err != nil {
			return err
		}
	}
	d.states, err = d.Alloc(kernel.Uint8, bytes)
	return err
}
