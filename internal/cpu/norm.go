package cpu

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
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

// normRows makes a norm's many short passes. It changes one tile in place, since a copy would cost as much as some of them.
type normRows[T simd.Float] struct {
	rows[T]
	*kernel.Norm
	fetching int     // the passes that are yet to prefetch
	rescue   float64 // since Rescue would copy the call for each row
}

func (e engine[T]) newNormRows(c *kernel.Norm) normRows[T] {
	r := normRows[T]{rows: e.newRows(), Norm: c, rescue: c.Rescue()}
	r.tile = simd.Tile[T]{A: r.a[:], B: r.b[:], C: r.c[:], Acc: r.acc[:], Rows: 1, K: 1}
	return r
}

// fetch prefetches a row of b. A centred norm has twice the passes, so two of them share the row.
func (r *normRows[T]) fetch(b *kernel.Buffer, row int) {
	t := &r.tile
	t.NextSize, r.fetching = b.Type.Size(), 1
	if r.Centred {
		t.NextSize, r.fetching = t.NextSize/2, 2
	}
	t.Next = rowAddress(b, row, r.Width)
	t.NextToo = t.Next
}

// fetchAtOnce has the next pass prefetch a row of two tensors of one type.
func (r *normRows[T]) fetchAtOnce(first, second *kernel.Buffer, row int) {
	t := &r.tile
	t.NextSize, r.fetching = first.Type.Size(), 1
	t.Next, t.NextToo = rowAddress(first, row, r.Width), rowAddress(second, row, r.Width)
}

// fetched moves the prefetching on, after a pass.
func (r *normRows[T]) fetched() {
	t := &r.tile
	r.fetching--
	if r.fetching <= 0 {
		t.NextSize = 0
	}
	t.Next += uintptr(t.NextSize * r.Width)
	t.NextToo += uintptr(t.NextSize * r.Width)
}

func rowAddress(b *kernel.Buffer, row, width int) uintptr {
	return uintptr(b.Host) + uintptr(row*width*b.Type.Size())
}

func (r *normRows[T]) pass(k *simd.Kernel[T], out, x, y, z []T, a, b, c float64) {
	t := &r.tile
	t.Out, t.X, t.Y, t.Z, t.Cols = out, x, y, z, len(out)
	r.a[0], r.b[0], r.c[0] = T(a), T(b), T(c)
	k.Rows(t)
	r.fetched()
}

// mean goes in blocks. y and z may be nil.
func (r *normRows[T]) mean(k *simd.Kernel[T], x, y, z []T, a, b, c float64) (total float64) {
	t := &r.tile
	r.a[0], r.b[0], r.c[0] = T(a), T(b), T(c)
	for lo := 0; lo < len(x); lo += rowBlock {
		t.X, t.Y, t.Z, t.Cols, r.acc[0] = x[lo:], tail(y, lo), tail(z, lo), min(rowBlock, len(x)-lo), 0
		k.Rows(t)
		total += float64(r.acc[0])
	}
	r.fetched()
	return total / float64(len(x))
}

// moments returns a row's mean, or 0 if the norm is not centred, and its mean square about that.
func (r *normRows[T]) moments(x []T) (mean, square float64) {
	if r.Centred { // about the first element, so that a large mean costs no digits
		mean = float64(x[0]) + r.mean(&r.ShortSum, x, nil, nil, float64(x[0]), 0, 0)
	}
	rest := mean - float64(T(mean))
	return mean, max(r.mean(&r.SquareSum, x, nil, nil, mean, 0, 0)-rest*rest, 0)
}

// measuredRow has a mean square of 1 as (x − mean)·rate + offset. x is the input's row times scale.
type measuredRow[T simd.Float] struct {
	x                         []T
	mean, rate, offset, scale float64
}

func (r *normRows[T]) measure(row int) measuredRow[T] {
	x := r.read(normInput, r.X, row*r.Width, r.Width)
	r.fetch(&r.X, row+1)
	mean, square := r.moments(x)
	square += r.Epsilon
	scale := 1.0
	inRange := square*r.rescue >= 1 && square <= math.MaxFloat64
	if !inRange {
		other, scaled := 1/r.rescue, r.area(normalised, r.Width)
		if square < 1 {
			other = r.rescue
		}
		r.pass(&r.Affine, scaled, x, nil, nil, 0, other, 0)
		// No scale helps a row that holds NaN or an infinity, and a large constant one must not grow.
		if m, s := r.moments(scaled); s <= math.MaxFloat64 {
			x, mean, square, scale = scaled, m, s+r.Epsilon*other*other, other
		}
	}
	rest, rate := mean-float64(T(mean)), 1/math.Sqrt(square)
	return measuredRow[T]{x, mean, rate, -rest * rate, scale}
}

func (r *normRows[T]) normalise(m *measuredRow[T]) []T {
	n := r.area(normalised, r.Width)
	r.pass(&r.Affine, n, m.x, nil, nil, m.mean, m.rate, m.offset)
	return n
}

// add sets out to x + y. It may be either.
func (r *normRows[T]) add(out, x, y []T) { r.pass(&r.Axpby, out, x, y, nil, 1, 1, 0) }

func (e engine[T]) norm(c kernel.Norm) { parallel.Loop(c.Rows(), grain/c.Width, normBody[T]{c, e}) }

type normBody[T simd.Float] struct {
	kernel.Norm
	engine engine[T]
}

func (c *normBody[T]) Run(lo, hi int) {
	r := c.engine.newNormRows(&c.Norm)
	defer r.release()
	gain, bias := kernel.Elements[T](c.Gain), kernel.Elements[T](c.Bias)
	for row := lo; row < hi; row++ {
		if c.Addends[0].Present() {
			r.addAddends(row)
		}
		m, y := r.measure(row), r.target(normResult, c.Y, row*c.Width, c.Width)
		if bias != nil {
			r.fetchAtOnce(&c.Y, &c.Y, row+1)
			r.pass(&r.Normalize, y, m.x, gain, bias, m.mean, m.rate, m.offset)
		} else {
			n := r.normalise(&m)
			r.fetchAtOnce(&c.Y, &c.Y, row+1)
			r.pass(&r.Product, y, n, gain, nil, 0, 0, 0)
		}
		r.write(c.Y, row*c.Width, y)
	}
}

// addAddends stores a row of X. Reading that back finds it in the cache, and rounded to its type.
func (r *normRows[T]) addAddends(row int) {
	at := row * r.Width
	first, second := r.read(normInput, r.Addends[0], at, r.Width), r.read(normAddend, r.Addends[1], at, r.Width)
	sum := r.target(normInput, r.X, at, r.Width)
	r.fetchAtOnce(&r.Addends[0], &r.Addends[1], row+1)
	r.add(sum, first, second)
	r.write(r.X, at, sum)
}

// The sums of columns that the backward pass makes.
const (
	gainSum = iota
	biasSum
	dxSum
	columnSums
)

func (e engine[T]) normGrad(c kernel.NormGrad) error {
	parts, perPart := rowParts(c.Rows(), c.Width, 1)
	scratch := borrow(columnSums * parts * c.Width * sizeOf[T]())
	defer lentScratch.Put(scratch)
	body := normGradBody[T]{NormGrad: c, engine: e, perPart: perPart}
	for i := range columnSums {
		body.partials[i] = kernel.Elements[T](*scratch)[i*parts*c.Width:][:parts*c.Width]
	}
	parallel.LoopBy(c.Rows(), perPart, body)
	for i, total := range [columnSums]kernel.Buffer{gainSum: c.DGain, biasSum: c.DBias, dxSum: c.DXSum} {
		if err := e.sumParts(total, body.partials[i]); err != nil {
			return err
		}
	}
	return nil
}

// normGradBody takes one part of the rows at a time.
type normGradBody[T simd.Float] struct {
	kernel.NormGrad
	engine   engine[T]
	perPart  int
	partials [columnSums][]T // a row for each part
}

func (c *normGradBody[T]) Run(lo, hi int) {
	r := c.engine.newNormRows(&c.Norm)
	defer r.release()
	// The sums grow in scratch memory. Among the partials, each core's prefetcher would take lines from its neighbour.
	var sums [columnSums][]T
	for i := range sums {
		sums[i] = r.area(normSums+i, c.Width)
		clear(sums[i])
	}
	for row := lo; row < hi; row++ {
		r.normGradRow(&c.NormGrad, row, sums[gainSum], sums[biasSum])
		if c.DXSum.Present() {
			r.add(sums[dxSum], sums[dxSum], r.read(normResult, c.DX, row*c.Width, c.Width))
		}
	}
	for i, sum := range sums {
		copy(c.partials[i][lo/c.perPart*c.Width:], sum)
	}
}

// With g = dy·gain and n the normalised x, dx = (g − mean g − n·mean(g·n))·rate.
func (r *normRows[T]) normGradRow(c *kernel.NormGrad, row int, dGain, dBias []T) {
	at, gain := row*c.Width, kernel.Elements[T](c.Gain)
	m := r.measure(row)
	rate := m.rate * m.scale
	if m.scale != 1 { // the scaled row's own rate, times the slope, could leave the range where dx does not
		m = measuredRow[T]{x: r.normalise(&m), rate: 1}
	}
	dy := r.read(normUpstream, c.DY, at, c.Width)
	r.fetch(&c.DY, row+1)
	var mean, slope float64
	if c.DX.Present() {
		if c.Centred {
			mean = r.mean(&r.Dot, dy, gain, nil, 0, 0, 0)
		}
		slope = r.mean(&r.NormalizedDot, m.x, dy, gain, m.mean, m.rate, m.offset)
		r.fetch(&c.DX, row+1)
	}
	r.pass(&r.Normalize, dGain, m.x, dy, dGain, m.mean, m.rate, m.offset)
	if c.DBias.Present() {
		r.add(dBias, dy, dBias)
	}
	if !c.DX.Present() {
		return
	}
	dx := r.target(normResult, c.DX, at, c.Width)
	r.tile.K = T(rate)
	if !c.Residual.Present() {
		r.pass(&r.NormalizeGrad, dx, m.x, dy, gain, m.mean, m.rate*slope, m.offset*slope+mean)
		r.write(c.DX, at, dx)
		return
	}
	// DX may be Residual. In a half type that is safe in its area by now, and a trip through DX rounds the row.
	own, residual := r.area(normUnrounded, c.Width), r.read(normAddend, c.Residual, at, c.Width)
	r.fetchAtOnce(&c.Residual, &c.Residual, row+1)
	r.pass(&r.NormalizeGrad, own, m.x, dy, gain, m.mean, m.rate*slope, m.offset*slope+mean)
	if c.DX.Type.IsHalf() {
		r.write(c.DX, at, own)
		own = r.read(normUnrounded, c.DX, at, c.Width)
	}
	r.add(dx, own, residual)
	r.write(c.DX, at, dx)
}
