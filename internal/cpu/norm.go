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

// normRows makes a norm's many short passes. It changes one tile in place, since a copy would cost as much as some of them.
type normRows[T simd.Float] struct {
	rows[T]
	*kernel.Norm
	ones   []T
	rescue float64 // since Rescue would copy the call for each row
}

func (e engine[T]) newNormRows(c *kernel.Norm) *normRows[T] {
	r := &normRows[T]{rows: e.newRows(), Norm: c, rescue: c.Rescue()}
	r.tile = simd.Tile[T]{A: r.a[:], B: r.b[:], C: r.c[:], Acc: r.acc[:], Rows: 1, K: 1}
	r.ones = r.temporary[:min(c.Width, rowBlock)]
	fill(r.ones, 1)
	return r
}

// fetch has the passes that follow prefetch a row of b.
func (r *normRows[T]) fetch(b *kernel.Buffer, row int) {
	t := &r.tile
	t.NextSize = b.Type.Size()
	t.Next = uintptr(b.Host) + uintptr(row*r.Width*t.NextSize)
	t.NextToo = t.Next
}

func (r *normRows[T]) pass(k *simd.Kernel[T], out, x, y, z []T, a, b, c float64) {
	t := &r.tile
	t.Out, t.X, t.Y, t.Z, t.Cols = out, x, y, z, len(out)
	r.a[0], r.b[0], r.c[0] = T(a), T(b), T(c)
	k.Rows(t)
}

// mean goes in blocks. If y is nil, it is all ones.
func (r *normRows[T]) mean(k *simd.Kernel[T], x, y []T, a T) (total float64) {
	t := &r.tile
	r.a[0] = a
	for lo := 0; lo < len(x); lo += rowBlock {
		if t.X, t.Y, t.Cols, r.acc[0] = x[lo:], r.ones, min(rowBlock, len(x)-lo), 0; y != nil {
			t.Y = y[lo:]
		}
		k.Rows(t)
		total += float64(r.acc[0])
	}
	return total / float64(len(x))
}

// moments returns a row's mean, or 0 if the norm is not centred, and its mean square about that.
func (r *normRows[T]) moments(x []T) (mean, square float64) {
	if r.Centred { // about the first element, so that a large mean costs no digits
		mean = float64(x[0]) + r.mean(&r.WeightedSum, x, nil, x[0])
	}
	rest := mean - float64(T(mean))
	return mean, max(r.mean(&r.SquareSum, x, nil, T(mean))-rest*rest, 0)
}

// normalise returns a row with a mean square of 1, and what it was multiplied by.
func (r *normRows[T]) normalise(row int) (n []T, rate float64) {
	x, n := r.read(normInput, r.X, row*r.Width, r.Width), r.area(normalised, r.Width)
	r.fetch(&r.X, row+1)
	mean, square := r.moments(x)
	square += r.Epsilon
	scale := 1.0
	if inRange := square*r.rescue >= 1 && square <= math.MaxFloat64; !inRange {
		other := 1 / r.rescue
		if square < 1 {
			other = r.rescue
		}
		r.pass(&r.Affine, n, x, nil, nil, 0, other, 0)
		// No scale helps a row that holds NaN or an infinity, and a large constant one must not grow.
		if m, s := r.moments(n); s <= math.MaxFloat64 {
			x, mean, square, scale = n, m, s+r.Epsilon*other*other, other
		}
	}
	rest := mean - float64(T(mean))
	rate = 1 / math.Sqrt(square)
	r.pass(&r.Affine, n, x, nil, nil, mean, rate, -rest*rate)
	return n, rate * scale
}

func (e engine[T]) norm(c kernel.Norm) {
	gain, bias, last := kernel.Elements[T](c.Gain), kernel.Elements[T](c.Bias), &e.Product
	if bias != nil {
		last = &e.MulAdd
	}
	parallel.Ranges(c.Rows(), grain/c.Width, func(lo, hi int) {
		r := e.newNormRows(&c)
		defer r.release()
		for row := lo; row < hi; row++ {
			n, _ := r.normalise(row)
			y := r.target(normResult, c.Y, row*c.Width, c.Width)
			r.fetch(&c.Y, row+1)
			r.pass(last, y, n, gain, bias, 0, 0, 0)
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
			r := e.newNormRows(&c.Norm)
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
func (r *normRows[T]) normGradRow(c *kernel.NormGrad, row int, dGain, dBias []T) {
	at := row * c.Width
	n, rate := r.normalise(row)
	dy := r.read(normUpstream, c.DY, at, c.Width)
	r.fetch(&c.DY, row+1)
	r.pass(&r.MulAdd, dGain, dy, n, dGain, 0, 0, 0)
	if c.DBias.Present() {
		r.pass(&r.Blend, dBias, dy, dBias, nil, 1, 1, 0)
	}
	if !c.DX.Present() {
		return
	}
	g, dx := r.area(normGained, c.Width), r.target(normResult, c.DX, at, c.Width)
	r.fetch(&c.DX, row+1)
	r.pass(&r.Product, g, dy, kernel.Elements[T](c.Gain), nil, 0, 0, 0)
	var mean float64
	if c.Centred {
		mean = r.mean(&r.Dot, g, nil, 0)
	}
	r.pass(&r.Combine, dx, g, n, nil, rate, -rate*r.mean(&r.Dot, g, n, 0), -rate*mean)
	r.write(c.DX, at, dx)
}
