package cpu

import (
	"cmp"
	"math"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (e engine[T]) adamW(c kernel.AdamW) {
	body := adamWBody[T]{AdamW: c}
	body.least, body.most = c.Range()
	body.first, body.second, body.gainsFit = c.Gains()
	forElements(e, c.W.Len, body)
}

// adamWBody is a call with its Range and its Gains.
type adamWBody[T simd.Float] struct {
	kernel.AdamW
	least, most   float64
	first, second float64
	gainsFit      bool
}

func (c *adamWBody[T]) RunGroup(g *group[T]) {
	w, grad, m, v := g.of(c.W), g.of(c.G), g.of(c.M), g.of(c.V)
	squares := g.sum(&pass[T]{kernel: &g.SquareSum, x: grad, a: g.zeros[:], next: g.prefetchAhead(c.G)})[0]
	smallest := float64(g.shift(v, -1, g.prefetchAhead(c.V))[0])
	inRange := c.gainsFit && squares*c.GradScale*c.GradScale <= c.most && smallest*c.Beta2 >= c.least
	if !inRange {
		adamWByRoots(c.AdamW, g.offset, g.offset+g.length)
		return
	}
	g.apply(&pass[T]{kernel: &g.Axpby, x: m, y: grad, out: m, a: g.constant(&g.a, c.Beta1), b: g.constant(&g.b, c.first)})
	g.apply(&pass[T]{kernel: &g.AxpbySquared, x: v, y: grad, out: v, a: g.constant(&g.a, c.Beta2), b: g.constant(&g.b, c.second)})
	g.apply(&pass[T]{
		kernel: &g.AdamStep, x: w, y: m, z: v, out: w, k: c.Epsilon, next: g.prefetchAt(chunk, []kernel.Buffer{c.G, c.V}),
		a: g.constant(&g.a, c.Decay), b: g.constant(&g.b, c.StepSize), c: g.constant(&g.c, c.RootScale),
	})
}

// adamWByRoots updates elements [lo, hi) slowly, without squaring a gradient.
func adamWByRoots(c kernel.AdamW, lo, hi int) {
	least, most := c.Range()
	kept, gained := math.Sqrt(c.Beta2), math.Sqrt(1-c.Beta2)
	for i := lo; i < hi; i++ {
		grad, v := c.G.Float(i)*c.GradScale, c.V.Float(i)
		root := -v
		if v >= 0 {
			root = math.Sqrt(v)
		}
		root = math.Hypot(kept*root, gained*grad)
		v = root * root
		if v < least || v > most {
			v = -root
		}
		m := c.Beta1*c.M.Float(i) + (1-c.Beta1)*grad
		var direction float64
		if m != 0 {
			direction = m / (root*c.RootScale + c.Epsilon)
		}
		c.M.SetFloat(i, m)
		c.V.SetFloat(i, v)
		c.W.SetFloat(i, c.Decay*c.W.Float(i)-c.StepSize*direction)
	}
}

func (e engine[T]) sumSquares(c kernel.SumSquares) {
	for _, x := range c.X {
		*c.Total = e.addSquares(*c.Total, x, c.Scale)
	}
}

// addSquares adds the chunks' sums to total in order, so that the number of workers does not matter.
func (e engine[T]) addSquares(total float64, x kernel.Buffer, scale float64) float64 {
	chunks := kernel.CeilDiv(x.Len, chunk)
	memory := borrow(chunks * kernel.Float64.Size())
	defer lentScratch.Put(memory)
	sums := kernel.Elements[float64](*memory)[:chunks]
	forElements(e, x.Len, sumSquaresBody[T]{x, scale, sums})
	for _, sum := range sums {
		total += sum
	}
	return total
}

type sumSquaresBody[T simd.Float] struct {
	x     kernel.Buffer
	scale float64
	sums  []float64 // one for each chunk
}

func (c *sumSquaresBody[T]) RunGroup(g *group[T]) {
	var sum float64
	if c.scale == 0 {
		sum = g.sum(&pass[T]{kernel: &g.SquareSum, x: g.of(c.x), a: g.zeros[:], next: g.prefetchAhead(c.x)})[0]
	}
	if c.scale != 0 || math.IsInf(sum, 0) { // perhaps only the squares are too large for T
		sum = wideSquares(c.x.Slice(g.offset, g.length), cmp.Or(c.scale, 1))
	}
	c.sums[g.offset/chunk] = sum
}

// wideSquares sums the squares of scale·x in float64.
func wideSquares(x kernel.Buffer, scale float64) (sum float64) {
	for i := range x.Len {
		v := scale * x.Float(i)
		sum += v * v
	}
	return sum
}
