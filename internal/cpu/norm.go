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
	normGained
	normResult
)

// normalise returns a row with a mean square of 1, and what it was multiplied by. It prefetches the next row of next.
func (r rows[T]) normalise(c *kernel.Norm, row int, next kernel.Buffer) (n []T, rate float64) {
	x, width := r.read(normInput, c.X, row*c.Width, c.Width), float64(c.Width)
	var mean float64
	if c.Centred { // about the first element, so that a large mean costs no digits
		mean = float64(x[0]) + r.sum(&r.Sum, x, nil, x[0])/width
	}
	rest := mean - float64(T(mean))
	rate = 1 / math.Sqrt(max(r.sum(&r.SquareSum, x, nil, T(mean))/width-rest*rest, 0)+c.Epsilon)
	n = r.area(normalised, c.Width)
	r.line(&r.Affine, fetching(simd.Tile[T]{X: x, Out: n}, next, next, (row+1)*c.Width), mean, rate, -rest*rate)
	return n, rate
}

func (e engine[T]) norm(c kernel.Norm) {
	gain, bias, last := kernel.Elements[T](c.Gain), kernel.Elements[T](c.Bias), &e.Product
	if bias != nil {
		last = &e.MulAdd
	}
	parallel.Ranges(c.Rows(), grain/c.Width, func(lo, hi int) {
		r := e.newRows()
		defer r.release()
		for row := lo; row < hi; row++ {
			n, _ := r.normalise(&c, row, c.X)
			y := r.target(normResult, c.Y, row*c.Width, c.Width)
			r.line(last, fetching(simd.Tile[T]{X: n, Y: gain, Z: bias, Out: y}, c.Y, c.Y, (row+1)*c.Width), 0, 0, 0)
			r.write(c.Y, row*c.Width, y)
		}
	})
}

// normGrad sums the gradients of the gain and the bias in fixed parts, so that the number of workers does not matter.
func (e engine[T]) normGrad(c kernel.NormGrad) error {
	perPart := max(grain/c.Width, int(math.Sqrt(float64(c.Rows()))), 1)
	parts := kernel.CeilDiv(c.Rows(), perPart)
	return Backend{}.WithScratch(2*parts*c.Width*sizeOf[T](), func(scratch kernel.Buffer) error {
		partials := kernel.Elements[T](scratch)
		parallel.For(parts, func(part int) {
			r := e.newRows()
			defer r.release()
			dGain, dBias := partials[part*c.Width:][:c.Width], partials[(parts+part)*c.Width:][:c.Width]
			clear(dGain)
			clear(dBias)
			for row := part * perPart; row < min((part+1)*perPart, c.Rows()); row++ {
				r.normGradRow(&c, row, dGain, dBias)
			}
		})
		for i, total := range []kernel.Buffer{c.DGain, c.DBias} {
			if !total.Present() {
				continue
			}
			sums := bufferOf(partials[i*parts*c.Width:][:parts*c.Width])
			if err := e.reduce(kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: parts, Inner: c.Width}, X: sums, Y: total}); err != nil {
				return err
			}
		}
		return nil
	})
}

// With g = dy·gain and n the normalised x, dx = (g − mean g − n·mean(g·n))·rate.
func (r rows[T]) normGradRow(c *kernel.NormGrad, row int, dGain, dBias []T) {
	at := row * c.Width
	n, rate := r.normalise(&c.Norm, row, c.X)
	dy := r.read(normUpstream, c.DY, at, c.Width)
	r.line(&r.MulAdd, fetching(simd.Tile[T]{X: dy, Y: n, Z: dGain, Out: dGain}, c.DY, c.DY, at+c.Width), 0, 0, 0)
	if c.DBias.Present() {
		r.line(&r.Blend, simd.Tile[T]{X: dy, Y: dBias, Out: dBias}, 1, 1, 0)
	}
	if !c.DX.Present() {
		return
	}
	g, dx, perElement := r.area(normGained, c.Width), r.target(normResult, c.DX, at, c.Width), -rate/float64(c.Width)
	r.line(&r.Product, fetching(simd.Tile[T]{X: dy, Y: kernel.Elements[T](c.Gain), Out: g}, c.DX, c.DX, at+c.Width), 0, 0, 0)
	var sum float64
	if c.Centred {
		sum = r.sum(&r.Sum, g, nil, 0)
	}
	r.line(&r.Combine, simd.Tile[T]{X: g, Y: n, Out: dx}, rate, perElement*r.sum(&r.Dot, g, n, 0), perElement*sum)
	r.write(c.DX, at, dx)
}
