package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// divergenceBlock is [lo, hi) along a group's lines.
type divergenceBlock[T simd.Float] struct {
	*divergenceGroup[T]
	index, lo, hi int
}

// of is the block's part of some numbers for each block of each line.
func (b *divergenceBlock[T]) of(summaries []T) []T {
	return summaries[b.index*b.g.count:][:b.g.count]
}

func (b *divergenceBlock[T]) sum(p *pass[T], into []T) {
	for line, sum := range b.g.sumOver(p, b.lo, b.hi) {
		into[line] = T(sum)
	}
}

func (b *divergenceBlock[T]) apply(p *pass[T]) { b.g.run(p, b.lo, b.hi, nil) }

// applyLast is group.applyLast for the block.
func (b *divergenceBlock[T]) applyLast(p *pass[T], logits operand) {
	if p.out.host == logits.host || !b.g.tryStreaming(p, b.lo, b.hi) {
		b.apply(p)
	}
}

// ahead prefetches the next block of a tensor, which after a row's last is in the next row.
func (b *divergenceBlock[T]) ahead(tensor kernel.Buffer) prefetch {
	return b.g.prefetchAt(chunk, []kernel.Buffer{tensor})
}

func (b *divergenceBlock[T]) findTerms() {
	g := b.g
	shifts, tensors := [sides][]T{g.a[:g.count], g.b[:g.count]}, [sides]kernel.Buffer{b.Student, b.Teacher}
	for i := range b.side {
		s := &b.side[i]
		peaks := b.of(s.blockPeaks)
		fill(peaks, T(math.Inf(-1)))
		g.run(&pass[T]{kernel: &g.Max, x: s.logits}, b.lo, b.hi, peaks)
		for line, peak := range peaks {
			shifts[i][line] = T(shiftOf(float64(peak)))
		}
		b.sum(&pass[T]{kernel: &g.ExpStore, x: s.logits, out: s.terms, a: shifts[i], k: b.Scale * math.Log2E, next: b.ahead(tensors[i])}, b.of(s.blockSums))
	}
	if !b.needsGap() {
		return
	}
	own, other := b.roles()
	if own == &b.side[teacher] {
		shifts[0], shifts[1] = shifts[1], shifts[0]
	}
	b.sum(&pass[T]{kernel: &g.GapSum, x: own.logits, y: other.logits, z: own.terms, a: shifts[0], b: shifts[1]}, b.of(own.blockMeans))
}

// findLogs leaves p·log(p/m) of each side, and its sum.
func (b *divergenceBlock[T]) findLogs() {
	g := b.g
	for i := range b.side {
		own, other := &b.side[i], &b.side[sides-1-i]
		if !own.grad.present() && b.Stage == kernel.DivergenceGradients {
			continue
		}
		for line := range g.count {
			g.a[line], g.b[line] = T(b.factor(own, b.index, line)), T(other.share*b.factor(other, b.index, line))
		}
		b.sum(&pass[T]{kernel: &g.MixtureLog, x: own.terms, y: other.terms, out: own.logs, a: g.a[:], b: g.b[:], k: own.share}, b.of(own.blockMeans))
	}
}

// upstream is what multiplies the gradient of a line's loss for its scaled logits.
func (b *divergenceBlock[T]) upstream(line int) float64 {
	factor := b.Scale * b.Factor
	if b.Norm.Present() {
		factor *= b.Norm.Float(0)
	}
	if b.Upstream.Present() {
		factor *= b.Upstream.Float(min(b.Tile.Row(b.g.first+line), b.Upstream.Len-1))
	}
	return factor
}

func (b *divergenceBlock[T]) writeGradients() {
	if b.mixes() {
		b.writeCentred(&b.side[student], 1)
		b.writeCentred(&b.side[teacher], 1)
		return
	}
	own, other := b.roles()
	if own.grad.present() { // before either gradient overwrites its logits
		b.findGaps(own, other)
	}
	b.writeCentred(own, b.Scale)
	if !other.grad.present() {
		return
	}
	g := b.g
	for line := range g.count {
		upstream := b.upstream(line)
		g.a[line], g.b[line] = T(upstream*b.factor(other, b.index, line)), T(-upstream*b.factor(own, b.index, line))
	}
	b.combine(other, other.terms, own.terms)
}

// findGaps leaves in own.logs its probabilities times the difference between the shifted logits.
func (b *divergenceBlock[T]) findGaps(own, other *divergenceSide[T]) {
	g := b.g
	for line := range g.count {
		g.a[line], g.b[line], g.c[line] = T(own.peaks[line]), T(other.peaks[line]), T(b.factor(own, b.index, line))
	}
	b.apply(&pass[T]{kernel: &g.Affine, x: own.terms, out: own.logs, a: g.zeros[:], b: g.c[:], c: g.zeros[:]})
	b.apply(&pass[T]{kernel: &g.Gap, x: own.logits, y: other.logits, z: own.logs, out: own.logs, a: g.a[:], b: g.b[:]})
}

// writeCentred gives a side the gradient share·(gain·logs − mean·p), if it is wanted.
func (b *divergenceBlock[T]) writeCentred(s *divergenceSide[T], gain float64) {
	if !s.grad.present() {
		return
	}
	g := b.g
	for line := range g.count {
		upstream := s.share * b.upstream(line)
		g.a[line], g.b[line] = T(upstream*gain), T(-upstream*weighted(b.factor(s, b.index, line), s.means[line]))
	}
	b.combine(s, s.logs, s.terms)
}

// combine sets a side's gradient to x·a + y·b, with the group's a and b.
func (b *divergenceBlock[T]) combine(s *divergenceSide[T], x, y operand) {
	g, tensor := b.g, b.Grad
	if s == &b.side[teacher] {
		tensor = b.TeacherGrad
	}
	b.applyLast(&pass[T]{kernel: &g.Combine, x: x, y: y, out: s.grad, a: g.a[:], b: g.b[:], c: g.zeros[:], next: g.unlessStreaming(b.ahead(tensor))}, s.logits)
}
