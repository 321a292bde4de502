package simd

import "math"

// point is what a formula sees of one element.
type point struct{ x, y, z, a, b, c, k float64 }

func (p point) exp() float64 { return math.Exp(p.k * math.Ln2 * (p.x - p.a)) }

func (p point) affine() float64 { return (p.x-p.a)*p.b + p.c }

func (p point) gap() float64 { return indicator(p.z != 0, ((p.x-p.a)-(p.y-p.b))*p.z) }

func (p point) kept() float64 { return indicator(p.y != 0, p.y*0+(p.x-p.a)) }

func (p point) mixtureLog() float64 {
	const least = 0x1p-1020
	own := p.x * p.a
	return own * math.Log(max(own, least)/max(own*p.k+p.y*p.b, least))
}

func indicator(holds bool, v float64) float64 {
	if holds {
		return v
	}
	return 0
}

func normalBelow(x float64) float64 { return math.Erfc(-x/math.Sqrt2) / 2 }

func logistic(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

// times is x·factor, for a factor that vanishes faster than x grows.
func times(x, factor float64) float64 { return indicator(factor != 0, x*factor) }

func add(acc, v float64) float64 { return acc + v }

func portableSet[T Float]() Set[T] {
	type formula = func(point) float64
	out := func(f formula) Kernel[T] { return portableKernel[T](f, nil, true) }
	sum := func(f formula) Kernel[T] { return portableKernel[T](f, add, false) }
	x := func(p point) float64 { return p.x }
	return Set[T]{
		Max:           portableKernel[T](x, func(acc, v float64) float64 { return max(acc, v) }, false),
		Min:           portableKernel[T](x, func(acc, v float64) float64 { return min(acc, v) }, false),
		Sum:           sum(func(p point) float64 { return p.x - p.a }),
		Dot:           sum(func(p point) float64 { return p.x * p.y }),
		WeightedSum:   sum(func(p point) float64 { return indicator(p.y != 0, (p.x-p.a)*p.y) }),
		CountEqual:    sum(func(p point) float64 { return indicator(p.x == p.a, 1) }),
		ExpSum:        sum(point.exp),
		ExpStore:      portableKernel[T](point.exp, add, true),
		ExpAffine:     out(func(p point) float64 { return p.exp()*p.b + p.c }),
		ExpAndTies:    out(func(p point) float64 { return p.exp()*p.b + indicator(p.x == p.a, p.c) }),
		Affine:        out(point.affine),
		Product:       out(func(p point) float64 { return (p.x - p.a) * p.y * p.k }),
		KeptProduct:   out(func(p point) float64 { return indicator(p.y != 0, (p.x-p.a)*p.y*p.k) }),
		Hide:          out(func(p point) float64 { return indicator(p.y > p.a, p.c) + indicator(!(p.y > p.a), p.x) }),
		MinusExp:      out(func(p point) float64 { return (p.x - p.a*math.Exp(p.y)) * p.k }),
		Axpby:         out(func(p point) float64 { return p.x*p.a + p.y*p.b }),
		AxpbySquared:  out(func(p point) float64 { return p.x*p.a + p.y*p.y*p.b }),
		AdamStep:      out(func(p point) float64 { return p.x*p.a - p.b*p.y/(math.Sqrt(p.z)*p.c+p.k) }),
		Tanh:          out(func(p point) float64 { return math.Tanh(p.x * p.k * math.Ln2 / 2) }),
		TanhGrad:      out(func(p point) float64 { return p.x * (1 - p.y*p.y) }),
		SquareSum:     sum(func(p point) float64 { return (p.x - p.a) * (p.x - p.a) }),
		MulAdd:        out(func(p point) float64 { return p.x*p.y + p.z }),
		Combine:       out(func(p point) float64 { return p.x*p.a + p.y*p.b + p.c }),
		Gap:           out(point.gap),
		GapSum:        sum(point.gap),
		MixtureLog:    portableKernel[T](point.mixtureLog, add, true),
		ShortSum:      sum(func(p point) float64 { return p.x - p.a }),
		Normalize:     out(func(p point) float64 { return p.affine()*p.y + p.z }),
		NormalizedDot: sum(func(p point) float64 { return p.affine() * (p.y * p.z) }),
		NormalizeGrad: out(func(p point) float64 { return (p.y*p.z - p.affine()) * p.k }),
		SumFrom:       sum(func(p point) float64 { return indicator(!(p.b > p.x-p.a), p.x-p.a) }),
		CountFrom:     sum(func(p point) float64 { return indicator(!(p.b > p.x-p.a), 1) }),
		Excess:        out(func(p point) float64 { return max(p.x-p.a-p.b, 0) }),
		Kept:          out(point.kept),
		KeptSum:       sum(point.kept),
		GELU:          out(func(p point) float64 { return times(p.x, normalBelow(p.x)) }),
		GELUGrad: out(func(p point) float64 {
			return p.y * (normalBelow(p.x) + times(p.x, math.Exp(-p.x*p.x/2))/math.Sqrt(2*math.Pi))
		}),
		SwiGLU:     out(func(p point) float64 { return times(p.x, logistic(p.x)) * p.y }),
		SwiGLUGrad: out(func(p point) float64 { return (logistic(p.x) + times(p.x, logistic(p.x)*logistic(-p.x))) * p.y * p.z }),
		Functions:  portableFunctions[T](),
		Drain:      drain[T],
		GEMM:       portableGEMM[T](),
	}
}

func drain[T Float](d *Drain[T]) {
	for i, v := range d.Acc[:d.N] {
		d.Totals[i], d.Acc[i] = d.Totals[i]+float64(v), 0
	}
}

// at reads an operand that the kernel may not have been given.
func at[T Float](s []T, i int) float64 {
	if len(s) == 0 {
		return 0
	}
	return float64(s[i])
}

func portableKernel[T Float](f func(point) float64, combine func(acc, v float64) float64, stores bool) Kernel[T] {
	line := func(t *Tile[T], line, start, step, length int) {
		p := point{a: at(t.A, line), b: at(t.B, line), c: at(t.C, line), k: float64(t.K)}
		acc := at(t.Acc, line)
		for i := start; length > 0; i, length = i+step, length-1 {
			p.x, p.y, p.z = float64(t.X[i]), at(t.Y, i), at(t.Z, i)
			v := f(p)
			if stores {
				t.Out[i] = T(v)
			}
			if combine != nil {
				acc = combine(acc, v)
			}
		}
		if combine != nil {
			t.Acc[line] = T(acc)
		}
	}
	return Kernel[T]{
		Rows: func(t *Tile[T]) {
			for r := range t.Rows {
				line(t, r, r*t.Stride, 1, t.Cols)
			}
		},
		Columns: func(t *Tile[T]) {
			for c := range t.Cols {
				line(t, c, c, t.Stride, t.Rows)
			}
		},
	}
}
