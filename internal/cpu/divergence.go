package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A divergence goes over its rows in blocks that stay in the first-level cache. Each block takes its
// exponentials about its own peak, so the logits are read once, while there is arithmetic to hide that behind.
// Later sweeps turn those terms into probabilities with one factor a block.

// The two sides of a divergence, in the order of kernel.DivergenceStats.
const (
	student = iota
	teacher
	sides
)

// The areas of scratch memory that a divergence uses. Each is the first of one for each side.
const (
	termsArea = sides * iota
	logsArea
	summariesArea
)

func (e engine[T]) divergence(c kernel.Divergence) {
	problem := writing(c.Lines, c.Student)
	problem.Loss = c.Pitch > c.Length // only a group of one row allows for a pitch
	forLines(e, problem, divergenceBody[T](c))
}

type divergenceBody[T simd.Float] kernel.Divergence

func (c *divergenceBody[T]) RunGroup(g *group[T]) {
	if g.count > 1 || !c.ignores(g.first) {
		d := c.open(g)
		d.run()
	}
	for i := 0; i < g.count && c.Labels.Present(); i++ {
		if c.ignores(g.first + i) {
			c.clearRow(g.first + i)
		}
	}
}

func (c *divergenceBody[T]) ignores(row int) bool {
	return c.Labels.Present() && c.Labels.Index(row) == c.Ignore
}

func (c *divergenceBody[T]) clearRow(row int) {
	if c.Loss.Present() {
		c.Loss.SetFloat(c.Tile.Row(row), 0)
	}
	for _, grad := range [...]kernel.Buffer{c.Grad, c.TeacherGrad} {
		if grad.Present() {
			clear(kernel.Elements[byte](grad.Slice(row*max(c.Length, c.Pitch), c.Length)))
		}
	}
}

// divergenceSide is what a group knows of the student or of the teacher.
type divergenceSide[T simd.Float] struct {
	logits, terms operand
	grad          operand // absent unless it is wanted
	logs          operand // under a mixture m, this side's p·log(p/m)
	share         float64 // of the loss that is this side's divergence from m

	// For each block of each line: its peak, the sum of its terms, and its part of the mean.
	blockPeaks, blockSums, blockMeans []T
	// For each line, as in kernel.DivergenceStats. An empty block's factor is 0, so an empty line's sum is too.
	peaks, sums, means []float64
}

// divergenceGroup is a group of a divergence's rows.
type divergenceGroup[T simd.Float] struct {
	*divergenceBody[T]
	g      *group[T]
	blocks int
	side   [sides]divergenceSide[T]
}

func (c *divergenceBody[T]) open(g *group[T]) divergenceGroup[T] {
	d := divergenceGroup[T]{divergenceBody: c, g: g, blocks: kernel.CeilDiv(g.length, chunk)}
	logits, grads := [sides]kernel.Buffer{c.Student, c.Teacher}, [sides]kernel.Buffer{c.Grad, c.TeacherGrad}
	// Under the KL divergence, one side's share is all and the other side is m itself.
	shares := [sides]float64{1 - c.Beta, c.Beta}
	if !d.mixes() {
		shares = [sides]float64{c.Beta, 1 - c.Beta}
	}
	for i := range d.side {
		s, n := &d.side[i], d.blocks*g.count
		s.logits, s.terms, s.share = g.of(logits[i]), g.scratchOperand(termsArea+i), shares[i]
		if grads[i].Present() {
			s.grad = g.of(grads[i])
		}
		if d.mixes() || s.share != 0 && s.grad.present() {
			s.logs = g.scratchOperand(logsArea + i)
		}
		// The float64s come first, for their alignment.
		wide := 3 * g.count * 8 / sizeOf[T]()
		room := g.area(summariesArea+i, wide+3*n)
		lines, blocks := kernel.Elements[float64](bufferOf(room[:wide])), room[wide:]
		s.peaks, s.sums, s.means = lines[:g.count], lines[g.count:][:g.count], lines[2*g.count:]
		s.blockPeaks, s.blockSums, s.blockMeans = blocks[:n], blocks[n:][:n], blocks[2*n:]
	}
	return d
}

func (c *divergenceBody[T]) mixes() bool { return kernel.Mixes(c.Beta) }

func (d *divergenceGroup[T]) run() {
	q, p := &d.side[student], &d.side[teacher]
	findsSums, findsMeans := d.Stage <= kernel.DivergenceShard, d.Stage != kernel.DivergenceGradients
	d.sweep(termsSweep)
	if findsSums {
		d.mergePeaks()
		d.mergeSums()
	}
	d.share(findsSums, d.Stats.Peaks, q.peaks, p.peaks)
	d.share(findsSums, d.Stats.Sums, q.sums, p.sums)
	if d.Stage != kernel.DivergenceShard {
		for line := range q.sums {
			q.sums[line], p.sums[line] = spreadNaN(q.sums[line], p.sums[line])
		}
	} else if d.mixes() {
		return
	}
	if d.mixes() {
		d.sweep(mixtureSweep)
	}
	if findsMeans {
		d.mergeMeans()
	}
	d.share(findsMeans, d.Stats.Means, q.means, p.means)
	for i := 0; i < d.g.count && d.Loss.Present() && d.Stage == 0; i++ {
		d.Loss.SetFloat(d.Tile.Row(d.g.first+i), divergenceOf(d.Beta, [sides]float64{q.sums[i], p.sums[i]}, [sides]float64{q.means[i], p.means[i]}))
	}
	if d.Grad.Present() || d.TeacherGrad.Present() {
		d.sweep(gradientSweep)
	}
}

// share stores what the call has found for each side, or else loads what an earlier one found for the whole rows.
func (d *divergenceGroup[T]) share(found bool, stats kernel.Buffer, ofStudent, ofTeacher []float64) {
	for i := 0; i < d.g.count && stats.Present(); i++ {
		pair := kernel.Elements[T](stats)[sides*d.Tile.Row(d.g.first+i):]
		if found {
			pair[student], pair[teacher] = T(ofStudent[i]), T(ofTeacher[i])
		} else {
			ofStudent[i], ofTeacher[i] = float64(pair[student]), float64(pair[teacher])
		}
	}
}

func (d *divergenceGroup[T]) mergePeaks() {
	for i := range d.side {
		s := &d.side[i]
		for line := range s.peaks {
			s.peaks[line] = math.Inf(-1)
			for at := line; at < len(s.blockPeaks); at += d.g.count {
				s.peaks[line] = max(s.peaks[line], float64(s.blockPeaks[at]))
			}
		}
	}
}

// rebase moves a block's terms from its own peak to that of the line.
func (d *divergenceGroup[T]) rebase(s *divergenceSide[T], block, line int) float64 {
	switch peak := float64(s.blockPeaks[block*d.g.count+line]); peak {
	case math.Inf(-1):
		return 0
	case s.peaks[line]:
		return 1
	default:
		return math.Exp(d.Scale * (peak - s.peaks[line]))
	}
}

// factor turns a block's terms into probabilities.
func (d *divergenceGroup[T]) factor(s *divergenceSide[T], block, line int) float64 {
	return d.rebase(s, block, line) / s.sums[line]
}

func (d *divergenceGroup[T]) mergeSums() {
	for i := range d.side {
		s := &d.side[i]
		clear(s.sums)
		for at, sum := range s.blockSums {
			block, line := at/d.g.count, at%d.g.count
			s.sums[line] += d.rebase(s, block, line) * float64(sum)
		}
	}
}

// spreadNaN makes both sums NaN if either side has no softmax, from where that reaches every result.
func spreadNaN(q, p float64) (float64, float64) {
	if q > 0 && p > 0 {
		return q, p
	}
	return math.NaN(), math.NaN()
}

// needsGap reports whether a KL divergence's mean is to be found. The gradient of the side that is m does without it.
func (d *divergenceGroup[T]) needsGap() bool {
	own, _ := d.roles()
	return !d.mixes() && d.Stage != kernel.DivergenceGradients && (d.Loss.Present() || own.grad.present())
}

// klSides gives the sides of KL(own ‖ other), for a beta of 0 or 1.
func klSides(beta float64) (own, other int) {
	if beta == 0 {
		return teacher, student
	}
	return student, teacher
}

func (d *divergenceGroup[T]) roles() (own, other *divergenceSide[T]) {
	i, j := klSides(d.Beta)
	return &d.side[i], &d.side[j]
}

func (d *divergenceGroup[T]) mergeMeans() {
	for i := range d.side {
		s := &d.side[i]
		clear(s.means)
		for at := 0; at < len(s.blockMeans) && d.mixes(); at++ {
			s.means[at%d.g.count] += float64(s.blockMeans[at])
		}
	}
	if !d.needsGap() {
		return
	}
	own, other := d.roles()
	for at, gap := range own.blockMeans {
		block, line := at/d.g.count, at%d.g.count
		if factor := d.factor(own, block, line); T(factor) != 0 && own.sums[line] != 0 {
			offset := shiftBetween(float64(own.blockPeaks[at]), own.peaks[line]) - shiftBetween(float64(other.blockPeaks[at]), other.peaks[line])
			own.means[line] += d.Scale * factor * (float64(gap) + offset*float64(own.blockSums[at]))
		}
	}
}

// shiftOf is what logits with some peak have subtracted from them.
func shiftOf(peak float64) float64 {
	if math.IsInf(peak, -1) {
		return 0
	}
	return peak
}

// shiftBetween is what shifted logits gain when they are taken about another peak.
func shiftBetween(from, to float64) float64 { return shiftOf(from) - shiftOf(to) }

// divergenceOf is a row's loss, from its statistics.
func divergenceOf(beta float64, sums, means [sides]float64) float64 {
	if kernel.Mixes(beta) {
		return (1-beta)*means[student] + beta*means[teacher]
	}
	own, other := klSides(beta)
	return means[own] + math.Log(sums[other]/sums[own])
}

// sweepKind is some work that is done for each block by itself.
type sweepKind int

const (
	termsSweep sweepKind = iota
	mixtureSweep
	gradientSweep
)

func (d *divergenceGroup[T]) sweep(kind sweepKind) {
	if d.g.split {
		parallel.Loop(d.blocks, grain/chunk, splitSweep[T]{*d, kind})
		return
	}
	d.sweepBlocks(kind, 0, d.blocks)
}

type splitSweep[T simd.Float] struct {
	row  divergenceGroup[T]
	kind sweepKind
}

func (s *splitSweep[T]) Run(first, last int) {
	d := s.row
	d.g = d.g.fork()
	defer d.g.release()
	d.g.split = false
	d.sweepBlocks(s.kind, first, last)
}

func (d *divergenceGroup[T]) sweepBlocks(kind sweepKind, first, last int) {
	for i := first; i < last; i++ {
		b := divergenceBlock[T]{d, i, i * chunk, min((i+1)*chunk, d.g.length)}
		switch kind {
		case termsSweep:
			b.findTerms()
		case mixtureSweep:
			b.findLogs()
		case gradientSweep:
			b.writeGradients()
		}
	}
}
