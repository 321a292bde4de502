package cuda

import (
	"fmt"
	"math/bits"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// As in places.cuh.
const (
	vectorBytes  = 16
	rowDepth     = 4
	columnDepth  = 8
	staticShared = 1 << 10 // bounds what a row kernel declares for its reductions
)

const (
	// maxBatches bounds a thread's running sum, and so its error; longer lines are cut into parts.
	maxBatches = 32
	// residentThreads is how many threads of these kernels an SM holds, at 64 registers each.
	residentThreads = 1024
	columnTeam      = 16
	columnThreads   = 512
	shortRowThreads = 128
	// stashingTeam leaves room for two blocks on an SM, so that one loads while the other reduces.
	stashingTeam = 512
	sector       = 8 // threads, whose vectors fill a cache line
)

// lineKernel describes a kernel built on line_loop.cuh.
type lineKernel struct {
	source, name   string
	stored         kernel.Type
	inputs         int
	gathers, emits bool
	brief          bool // it has a variant for BriefRows
	tiny           bool // and variants for TinyRows
	shallow        bool // its layout is ShallowRows
	shifts         bool // what it gathers includes a running maximum
}

func (k lineKernel) width() int { return vectorBytes / k.stored.Size() }

// stashes reports whether the kernel needs a line again after it has gathered from it.
func (k lineKernel) stashes() bool { return k.gathers && k.emits }

// depth is how many vectors of each input a thread has in a batch.
func (k lineKernel) depth() int { return rowDepth >> flag(k.shallow) }

type linePlan struct {
	name kernel.Plan
	partition
	grid
	brief bool
}

// PlanFor names the plan that a problem takes.
func (l limits) PlanFor(s kernel.Problem) (kernel.Plan, error) {
	p, err := l.plan(s.Lines, lineKernel{stored: s.Type, inputs: 1, gathers: true, shifts: true, emits: s.Writes})
	return p.name, err
}

func (l limits) plan(lines kernel.Lines, k lineKernel) (p linePlan, err error) {
	if !k.shifts && lines.Force != kernel.Split && lines.Force != kernel.Across {
		lines.Force = kernel.Auto
	}
	switch vectors := vectorsOf(lines, lines.Length, k); {
	case lines.Inner > 1:
		p = l.planColumns(lines)
	case lines.Force == kernel.Across || vectors <= warp*k.depth() && lines.Force != kernel.Split:
		p = planShortRows(lines, k)
	default:
		p = l.planLongRows(lines, k)
	}
	if lines.Force == kernel.OnePass && k.emits && (p.name == kernel.Online || p.name == kernel.Split) {
		return p, fmt.Errorf("a row of %d %v does not fit on chip, as the one-pass plan needs", lines.Length, k.stored)
	}
	if lines.Force != kernel.Auto {
		p.name = lines.Force
	} else if lines.Offline && p.name == kernel.Online {
		p.name = kernel.ThreePass
	}
	p.lines, p.length, p.inner, p.rounds = int64(lines.Count()), int64(lines.Length), int64(lines.Inner), 1
	p.pitch = int64(max(lines.Length, lines.Pitch))
	// A part of a warp would raise its maximum many times along a long row, each with an error.
	manyBatches := lines.Force == kernel.Across && lines.Inner == 1 && !p.brief
	if k.shifts && (p.name == kernel.ThreePass || manyBatches || lines.Offline && p.name != kernel.OnePass && p.name != kernel.Online) {
		p.rounds = 2
	}
	if k.shifts && (lines.Force == kernel.Online || p.rounds == 2) {
		p.stashed, p.shared = 0, 0
	}
	return p, nil
}

func ceilPow2(n int) int { return 1 << bits.Len(uint(n-1)) }

// vectorsOf counts the vectors that length elements of a row may touch.
func vectorsOf(lines kernel.Lines, length int, k lineKernel) int {
	if lines.Length%k.width() != 0 { // rows then begin within a vector
		length += k.width() - 1
	}
	return kernel.CeilDiv(length, k.width())
}

// cut divides lines into parts of at least one batch each: enough to keep each
// part within maxBatches, and to make up linesAtOnce.
func cut(lines kernel.Lines, batchLength, linesAtOnce int) (parts, partLength int) {
	batches := kernel.CeilDiv(lines.Length, batchLength)
	parts = kernel.CeilDiv(batches, maxBatches)
	if spare := linesAtOnce / lines.Count(); spare > 1 && batches > 2 {
		parts = max(parts, min(batches, spare))
	}
	partLength = kernel.CeilDiv(batches, parts) * batchLength
	return kernel.CeilDiv(lines.Length, partLength), partLength
}

func (l limits) planColumns(lines kernel.Lines) linePlan {
	team := min(columnTeam, ceilPow2(kernel.CeilDiv(lines.Length, columnDepth)))
	if lines.Count() < warp { // too few lines for a warp to lie across
		team = min(columnThreads/ceilPow2(lines.Count()), ceilPow2(kernel.CeilDiv(lines.Length, columnDepth)))
	}
	across := columnThreads / team
	parts, partLength := cut(lines, team*columnDepth, l.multiprocessors*residentThreads/team)
	return linePlan{
		kernel.Across,
		partition{team: int64(team), parts: int64(parts), partLength: int64(partLength)},
		grid{blocks: kernel.CeilDiv(lines.Count(), across) * parts, threads: columnThreads},
		false,
	}
}

// planShortRows gives each row a warp, or a part of one.
func planShortRows(lines kernel.Lines, k lineKernel) linePlan {
	vectors, name := vectorsOf(lines, lines.Length, k), kernel.OnePass
	team := max(ceilPow2(kernel.CeilDiv(vectors, k.depth())), min(ceilPow2(vectors), sector))
	if team < warp || lines.Force == kernel.Across {
		team, name = min(team, warp/2), kernel.Across
	}
	parts, partLength := cut(lines, team*k.depth()*k.width(), 0)
	return linePlan{
		name,
		partition{team: int64(team), parts: int64(parts), partLength: int64(partLength)},
		grid{blocks: kernel.CeilDiv(lines.Outer*parts*team, shortRowThreads), threads: shortRowThreads, mayShare: true},
		vectors <= team*k.depth(),
	}
}

// tinyLayout names the variant of TinyRows that suits, if one does, and gives its team. That of BlockRows is a whole block.
func tinyLayout(lines kernel.Lines, k lineKernel) (name string, team int) {
	vectors, whole := lines.Length/k.width(), lines.Length%k.width() == 0
	switch {
	case !k.tiny || lines.Inner > 1 || lines.Pitch > lines.Length || lines.Force != kernel.Auto && lines.Force != kernel.OnePass:
		return "", 0
	case whole && vectors == 1:
		return "OneVector", 1
	case whole && vectors <= 2*sector:
		return "TwoVectors", ceilPow2(kernel.CeilDiv(vectors, 2))
	case whole && vectors > warp*rowDepth && vectors <= maxThreads*rowDepth:
		return "BlockRows", kernel.RoundUp(kernel.CeilDiv(vectors, rowDepth), warp)
	case whole || lines.Length > 8*warp:
		return "", 0
	case lines.Length <= 8 && lines.Length != 3:
		return "TwoElements", ceilPow2(kernel.CeilDiv(lines.Length, 2))
	case lines.Length <= 2*warp:
		return "FourElements", ceilPow2(kernel.CeilDiv(lines.Length, 4))
	default:
		return "EightElements", ceilPow2(kernel.CeilDiv(lines.Length, 8))
	}
}

// planLongRows tries ever more costly ways to hold a row on chip.
func (l limits) planLongRows(lines kernel.Lines, k lineKernel) linePlan {
	p := l.planRows(lines, k, stashingTeam)
	shouldFit := func() bool {
		return lines.Force == kernel.Auto && p.name == kernel.Online || lines.Force == kernel.OnePass && p.name != kernel.OnePass
	}
	// One block to an SM holds more of the row, but keeps memory busy only with asynchronous copies, which bfloat16 has on every card.
	if p.name == kernel.Online && k.stored == kernel.BFloat16 || lines.Force == kernel.OnePass && shouldFit() {
		p = l.planRows(lines, k, maxThreads)
	}
	for blocks := 2; blocks <= l.largestCluster() && k.stashes() && shouldFit(); blocks++ {
		partLength := kernel.RoundUp(kernel.CeilDiv(lines.Length, blocks), sector*k.width())
		if shared, fits := l.planParts(lines, k, stashingTeam, partLength, true); fits {
			p = shared
			p.name, p.clustered, p.cluster = kernel.OnePass, 1, int(p.parts)
		}
	}
	return p
}

// planRows gives each row, or part of a row, a block of up to limit threads.
func (l limits) planRows(lines kernel.Lines, k lineKernel, limit int) linePlan {
	maySplit := lines.Force == kernel.Auto || lines.Force == kernel.Split
	if !k.stashes() || maySplit && 2*lines.Outer <= l.multiprocessors {
		limit = defaultThreads
	}
	linesAtOnce, batchLength := 0, limit*k.depth()*k.width()
	if maySplit {
		linesAtOnce = l.multiprocessors * residentThreads / limit
	}
	parts, partLength := cut(lines, batchLength, linesAtOnce)
	switch {
	case !k.gathers: // nothing ties a row together, so no block need be slower than another
		partLength = batchLength
	case lines.Force == kernel.Split && parts == 1:
		partLength = kernel.CeilDiv(lines.Length, 2*k.width()) * k.width()
	}
	if partLength < lines.Length {
		p, _ := l.planParts(lines, k, limit, partLength, false)
		return p
	}
	p, fits := l.planParts(lines, k, limit, partLength, true)
	p.name = kernel.Online
	if fits {
		p.name = kernel.OnePass
	}
	return p
}

// planParts gives each part of a row a block. If they hold what they have read, it reports whether all of that fits.
func (l limits) planParts(lines kernel.Lines, k lineKernel, limit, partLength int, holds bool) (p linePlan, fits bool) {
	parts := kernel.CeilDiv(lines.Length, partLength)
	vectors := vectorsOf(lines, min(partLength, lines.Length), k)
	batches := kernel.CeilDiv(vectors, limit*k.depth())
	team := kernel.RoundUp(kernel.CeilDiv(vectors, batches*k.depth()), warp)
	p = linePlan{
		kernel.Split,
		partition{team: int64(team), parts: int64(parts), partLength: int64(partLength)},
		grid{blocks: lines.Outer * parts, threads: team, mayShare: true},
		false,
	}
	if !holds || !k.stashes() {
		return p, batches == 1
	}
	const reserved = 1 << 10 // by the driver, for each block
	budget := min(l.sharedPerBlock, l.sharedPerSM/(residentThreads/limit)-reserved) - staticShared
	perBatch := team * k.depth() * vectorBytes * k.inputs
	p.stashed = int64(min(batches-1, budget/perBatch))
	p.shared = int(p.stashed) * perBatch
	return p, int(p.stashed) == batches-1
}
