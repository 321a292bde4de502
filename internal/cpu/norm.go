package cpu

import (
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

func (e engine[T]) norm(c kernel.Norm) { parallel.Loop(c.Rows(), grain/c.Width, normBody[T]{c, e}) }

type normBody[T simd.Float] struct {
	kernel.Norm
	engine engine[T]
}

func (c *normBody[T]) Run(lo, hi int) {
	r := c.engine.newNormRows(&c.Norm)
	defer r.release()
	t, gain, bias := &r.tile, kernel.Elements[T](c.Gain), kernel.Elements[T](c.Bias)
	for row := lo; row < hi; row++ {
		if c.Addends[0].Present() {
			r.addAddends(row)
		}
		r.measure(row)
		y := r.targetRow(normResult, &c.Y, row)
		k, x := &r.Normalize, r.x
		if bias != nil {
			r.setParameters(r.mean, r.rate, r.offset)
		} else {
			k, x = &r.Product, r.normalise()
			r.setParameters(0, 0, 0)
		}
		t.Out, t.X, t.Y, t.Z = y, x, gain, bias
		r.fetchAtOnce(&c.Y, &c.Y, row+1)
		r.pass(k)
		r.writeRow(&c.Y, row, y)
	}
}

// addAddends stores a row of X. Reading that back finds it in the cache, and rounded to its type.
func (r *normRows[T]) addAddends(row int) {
	first, second := r.readRow(normInput, &r.Addends[0], row), r.readRow(normAddend, &r.Addends[1], row)
	sum := r.targetRow(normInput, &r.X, row)
	r.fetchAtOnce(&r.Addends[0], &r.Addends[1], row+1)
	r.add(sum, first, second)
	r.writeRow(&r.X, row, sum)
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
	gain := kernel.Elements[T](c.Gain)
	for row := lo; row < hi; row++ {
		r.normGradRow(&c.NormGrad, row, gain, &sums)
		if c.DXSum.Present() {
			r.add(sums[dxSum], sums[dxSum], r.readRow(normResult, &c.DX, row))
		}
	}
	for i, sum := range sums {
		copy(c.partials[i][lo/c.perPart*c.Width:], sum)
	}
}

// With g = dy·gain and n the normalised x, dx = (g − mean g − n·mean(g·n))·rate.
func (r *normRows[T]) normGradRow(c *kernel.NormGrad, row int, gain []T, sums *[columnSums][]T) {
	r.measure(row)
	t := &r.tile
	t.K = T(r.rate * r.scale)
	if r.scale != 1 { // the scaled row's own rate, times the slope, could leave the range where dx does not
		r.x = r.normalise()
		r.mean, r.rate, r.offset = 0, 1, 0
	}
	dy := r.readRow(normUpstream, &c.DY, row)
	r.fetch(&c.DY, row+1)
	r.setParameters(r.mean, r.rate, r.offset)
	var mean, slope float64
	if c.DX.Present() {
		t.X, t.Y, t.Z = gain, dy, gain
		if c.Centred {
			mean = r.average(&r.Dot)
		}
		t.X = r.x
		slope = r.average(&r.NormalizedDot)
		r.fetch(&c.DX, row+1)
	}
	t.Out, t.X, t.Y, t.Z = sums[gainSum], r.x, dy, sums[gainSum]
	r.pass(&r.Normalize)
	if c.DBias.Present() {
		r.add(sums[biasSum], sums[biasSum], dy)
	}
	if !c.DX.Present() {
		return
	}
	r.setParameters(r.mean, r.rate*slope, r.offset*slope+mean)
	dx := r.targetRow(normResult, &c.DX, row)
	t.Out, t.X, t.Z = dx, r.x, gain
	if c.Residual.Present() {
		r.passWithResidual(c, row, dx)
	} else {
		r.pass(&r.NormalizeGrad)
	}
	r.writeRow(&c.DX, row, dx)
}

// passWithResidual makes the last pass, and sets dx to its result plus the residual.
// DX may be Residual. In a half type that is safe in its area, and a trip through DX rounds the row.
func (r *normRows[T]) passWithResidual(c *kernel.NormGrad, row int, dx []T) {
	own, residual := r.area(normUnrounded, c.Width), r.readRow(normAddend, &c.Residual, row)
	r.tile.Out = own
	r.fetchAtOnce(&c.Residual, &c.Residual, row+1)
	r.pass(&r.NormalizeGrad)
	if c.DX.Type.IsHalf() {
		r.writeRow(&c.DX, row, own)
		own = r.readRow(normUnrounded, &c.DX, row)
	}
	r.add(dx, own, residual)
}
