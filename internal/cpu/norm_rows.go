package cpu

import (
	"math"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The areas of scratch memory that a norm uses.
const (
	normInput = iota
	normalised
	normUpstream
	normUnrounded
	normResult
	normAddend
	normSums // and the areas after it, one for each sum of columns
)

// normRows makes a norm's many short passes over whole rows. They change one tile in place, and only
// in what differs, since filling it in would cost as much as some of them.
type normRows[T simd.Float] struct {
	rows[T]
	*kernel.Norm
	fetching int     // the passes that are yet to prefetch
	rescue   float64 // since Rescue would copy the call for each row

	// The row that was measured last has a mean square of 1 as (x − mean)·rate + offset. x is the input's row times scale.
	x                         []T
	mean, rate, offset, scale float64
}

func (e engine[T]) newNormRows(c *kernel.Norm) normRows[T] {
	r := normRows[T]{rows: e.newRows(), Norm: c, rescue: c.Rescue()}
	r.tile = simd.Tile[T]{A: r.a[:], B: r.b[:], C: r.c[:], Acc: r.acc[:], Rows: 1, Cols: c.Width, K: 1}
	return r
}

// readRow, targetRow and writeRow are read, target and write for a row.

func (r *normRows[T]) readRow(area int, b *kernel.Buffer, row int) []T {
	if b.Type != typeOf[T]() {
		return r.read(area, *b, row*r.Width, r.Width)
	}
	return unsafe.Slice((*T)(b.Host), b.Len)[row*r.Width:][:r.Width]
}

func (r *normRows[T]) targetRow(area int, b *kernel.Buffer, row int) []T {
	if b.Type != typeOf[T]() {
		return r.area(area, r.Width)
	}
	return unsafe.Slice((*T)(b.Host), b.Len)[row*r.Width:][:r.Width]
}

func (r *normRows[T]) writeRow(b *kernel.Buffer, row int, values []T) {
	if b.Type != typeOf[T]() {
		r.write(*b, row*r.Width, values)
	}
}

// fetch prefetches a row of b. A centred norm has twice the passes, so two of them share the row.
func (r *normRows[T]) fetch(b *kernel.Buffer, row int) {
	r.fetchAtOnce(b, b, row)
	if r.Centred {
		r.tile.NextSize, r.fetching = r.tile.NextSize/2, 2
	}
}

// fetchAtOnce has the next pass prefetch a row of two tensors of one type.
func (r *normRows[T]) fetchAtOnce(first, second *kernel.Buffer, row int) {
	t, size := &r.tile, first.Type.Size()
	skip := uintptr(row * r.Width * size)
	t.Next, t.NextToo, t.NextSize, r.fetching = uintptr(first.Host)+skip, uintptr(second.Host)+skip, size, 1
}

// fetched moves the prefetching on, after a pass.
func (r *normRows[T]) fetched() {
	t := &r.tile
	r.fetching--
	if r.fetching <= 0 {
		t.NextSize = 0
		return
	}
	t.Next += uintptr(t.NextSize * r.Width)
	t.NextToo = t.Next
}

func (r *normRows[T]) setParameters(a, b, c float64) { r.a[0], r.b[0], r.c[0] = T(a), T(b), T(c) }

func (r *normRows[T]) pass(k *simd.Kernel[T]) {
	k.Rows(&r.tile)
	r.fetched()
}

// average is that of a summing pass over the row.
func (r *normRows[T]) average(k *simd.Kernel[T]) float64 {
	if r.Width > rowBlock {
		return r.sumInBlocks(k) / float64(r.Width)
	}
	r.acc[0] = 0
	k.Rows(&r.tile)
	r.fetched()
	return float64(r.acc[0]) / float64(r.Width)
}

func (r *normRows[T]) sumInBlocks(k *simd.Kernel[T]) (total float64) {
	t := &r.tile
	x, y, z, next, nextToo := t.X, t.Y, t.Z, t.Next, t.NextToo
	for lo := 0; lo < r.Width; lo += rowBlock {
		t.X, t.Y, t.Z, t.Cols, r.acc[0] = x[lo:], tail(y, lo), tail(z, lo), min(rowBlock, r.Width-lo), 0
		t.Next, t.NextToo = next+uintptr(lo*t.NextSize), nextToo+uintptr(lo*t.NextSize)
		k.Rows(t)
		total += float64(r.acc[0])
	}
	t.X, t.Y, t.Z, t.Cols, t.Next, t.NextToo = x, y, z, r.Width, next, nextToo
	r.fetched()
	return total
}

// add sets out to x + y. It may be either.
func (r *normRows[T]) add(out, x, y []T) {
	t := &r.tile
	t.Out, t.X, t.Y = out, x, y
	r.Functions.Add[0](t)
	r.fetched()
}

// moments returns a row's mean, or 0 if the norm is not centred, and its mean square about that.
func (r *normRows[T]) moments(x []T) (mean, square float64) {
	r.tile.X = x
	if r.Centred { // about the first element, so that a large mean costs no digits
		r.a[0] = x[0]
		mean = float64(x[0]) + r.average(&r.ShortSum)
	}
	r.a[0] = T(mean)
	rest := mean - float64(T(mean))
	return mean, max(r.average(&r.SquareSum)-rest*rest, 0)
}

func (r *normRows[T]) measure(row int) {
	r.x, r.scale = r.readRow(normInput, &r.X, row), 1
	r.fetch(&r.X, row+1)
	mean, square := r.moments(r.x)
	square += r.Epsilon
	inRange := square*r.rescue >= 1 && square <= math.MaxFloat64
	if !inRange {
		other := 1 / r.rescue
		if square < 1 {
			other = r.rescue
		}
		scaled := r.affine(0, other, 0)
		// No scale helps a row that holds NaN or an infinity, and a large constant one must not grow.
		if m, s := r.moments(scaled); s <= math.MaxFloat64 {
			r.x, mean, square, r.scale = scaled, m, s+r.Epsilon*other*other, other
		}
	}
	rest, rate := mean-float64(T(mean)), 1/math.Sqrt(square)
	r.mean, r.rate, r.offset = mean, rate, -rest*rate
}

// affine gives (x − a)·b + c of the measured row.
func (r *normRows[T]) affine(a, b, c float64) []T {
	t := &r.tile
	t.Out, t.X = r.area(normalised, r.Width), r.x
	r.setParameters(a, b, c)
	r.pass(&r.Affine)
	return t.Out
}

func (r *normRows[T]) normalise() []T { return r.affine(r.mean, r.rate, r.offset) }
