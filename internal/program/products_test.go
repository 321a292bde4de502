package program

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// multiply takes matrices, each of which may be stored transposed.
func (b *builder) multiply(x, y *Value, transX, transY bool) *Value {
	c := kernel.MatMul{Batch: 1, M: x.Shape[0], K: x.Shape[1], N: y.Shape[1], TransA: transX, TransB: transY}
	if transX {
		c.M, c.K = c.K, c.M
	}
	if transY {
		c.N = y.Shape[0]
	}
	return b.add(testOp{"product", func(reads, writes []kernel.Buffer) kernel.Call {
		c := c
		c.A, c.B, c.C = reads[0], reads[1], writes[0]
		return c
	}}, []int{c.M, c.N}, x, y)
}

func (b *builder) cast(x *Value, to kernel.Type) *Value {
	defer func(t kernel.Type) { b.t = t }(b.t)
	b.t = to
	return b.add(Map{kernel.Identity, []View{{}}}, x.Shape, x)
}

// master is a float32 input, cast to the builder's type.
func (b *builder) master(name string, shape ...int) *Value {
	w := b.input(name, shape...)
	w.Type = kernel.Float32
	return b.cast(w, b.t)
}

func joinAndFold(p Program) Program { return UseStrides(FoldViews(JoinProducts(FoldViews(p)))) }

func count(p Program, op string) int { return strings.Count(p.String(), "= "+op) }

// requireClose compares the float32 results of two programs.
func requireClose(t *testing.T, want, got Program, tolerance float64) {
	t.Helper()
	floats := func(b []byte) []float32 { return unsafe.Slice((*float32)(unsafe.Pointer(&b[0])), len(b)/4) }
	results := run(t, got)
	for name, bytes := range run(t, want) {
		top := 0.0
		for _, v := range floats(bytes) {
			top = max(top, math.Abs(float64(v)))
		}
		require.InDeltaSlice(t, floats(bytes), floats(results[name]), tolerance*top, "%s of\n%v", name, got)
	}
}

func TestCastWeightsAreJoinedWithoutACopy(t *testing.T) {
	b := &builder{t: kernel.BFloat16}
	x := b.input("x", 2, 8)
	gate := b.multiply(x, b.master("gate", 16, 8), false, true)
	up := b.multiply(x, b.master("up", 16, 8), false, true)
	result("y", b.binary(kernel.Mul, gate, up))
	joined := joinAndFold(b.Program)
	requireText(t, joined,
		"%0 bfloat16[1 256] = concat(gate, up)",
		"%1 bfloat16[2 32] = product and 1 more(x, %0)",
		"y bfloat16[2 16] = map{mul(x0, x1)}(%1[2 16] by [32 1], %1+16[2 16] by [32 1])")
	require.Equal(t, run(t, b.Program), run(t, joined))
	for _, call := range joined[0].symbolicCall().(kernel.Sequence) {
		require.IsType(t, kernel.Cast{}, call)
	}
}

func TestWeightsAreCopiedOnlyForManyRows(t *testing.T) {
	for rows, products := range map[int]int{4: 2, 256: 1} {
		for _, transposed := range []bool{false, true} {
			b := newBuilder()
			x := b.input("x", rows, 8)
			result("y", b.binary(kernel.Mul, b.multiply(x, b.input("u", 8, 8), false, transposed), b.multiply(x, b.input("w", 8, 8), false, transposed)))
			joined := joinAndFold(b.Program)
			require.Equal(t, products, count(joined, "product"))
			requireClose(t, b.Program, joined, 1e-6)
		}
	}
}

func TestProductsThatCannotOrShouldNotMeetStayApart(t *testing.T) {
	for name, second := range map[string]func(b *builder, x, first *Value) *Value{
		"one needs the other": func(b *builder, x, first *Value) *Value {
			return b.multiply(x, b.view(b.unary(kernel.Tanh, first), 0, []int{8, 8}, []int{8, 1}), false, false)
		},
		"other work lies between": func(b *builder, x, first *Value) *Value {
			result("other", b.multiply(b.unary(kernel.Tanh, first), b.input("v", 8, 8), false, false))
			return b.multiply(x, b.input("w", 8, 8), false, false)
		},
		"rows would not be aligned": func(b *builder, x, _ *Value) *Value { return b.multiply(x, b.input("w", 8, 3), false, false) },
	} {
		b := newBuilder()
		x := b.input("x", 256, 8)
		first := b.multiply(x, b.input("u", 8, 8), false, false)
		result("z", b.unary(kernel.Neg, second(b, x, first)))
		result("y", b.unary(kernel.Neg, first))
		require.Equal(t, b.String(), JoinProducts(b.Program).String(), name)
	}
}

// Each program is the two passes of some projections, with gradients that arrive as copies or not, and other terms in the sum.
func TestJoiningRandomProjectionsChangesOnlyRounding(t *testing.T) {
	fewer := 0
	for seed := range 150 {
		r, b := rand.New(rand.NewPCG(uint64(seed), 1)), newBuilder()
		rows, transposed, copied := 128*(1+r.IntN(2)), r.IntN(2) == 0, r.IntN(4) > 0
		x := b.input("x", rows, 8)
		var weights, terms []*Value
		for i := range 2 + r.IntN(3) {
			name, shape := string(rune('a'+i)), []int{8, 4 * (1 + r.IntN(2))}
			if transposed {
				shape[0], shape[1] = shape[1], shape[0]
			}
			w := b.input(name, shape...)
			if i > 0 && r.IntN(8) == 0 {
				w = weights[0]
			}
			weights = append(weights, w)
			result("y"+name, b.unary(kernel.Tanh, b.multiply(x, w, false, transposed)))
		}
		for _, i := range r.Perm(len(weights)) {
			name, width := string(rune('a'+i)), weights[i].Len()/8
			dy := b.input("dy"+name, rows, width)
			if copied {
				dy = b.view(dy, 0, []int{rows, width}, []int{1, rows})
			}
			terms = append(terms, b.multiply(dy, weights[i], false, !transposed))
			if transposed {
				result("d"+name, b.multiply(dy, x, true, false))
			} else {
				result("d"+name, b.multiply(x, dy, true, false))
			}
			if seed%3 == 0 || r.IntN(8) == 0 {
				result("bias"+name, b.sum(dy))
			}
			if r.IntN(3) == 0 {
				terms = append(terms, b.input("other"+name, rows, 8))
			}
		}
		for len(terms) > 1 {
			r.Shuffle(len(terms), func(i, j int) { terms[i], terms[j] = terms[j], terms[i] })
			terms = append(terms[2:], b.binary(kernel.Add, terms[0], terms[1]))
			if r.IntN(10) == 0 {
				result(string(rune('A'+len(terms))), terms[len(terms)-1])
			}
		}
		result("dx", terms[0])
		before := b.String()
		joined := Schedule(Fuse(joinAndFold(b.Program)))
		require.Equal(t, before, b.String())
		requireClose(t, b.Program, joined, 1e-5)
		if count(joined, "product") == 3 {
			fewer++
		}
	}
	require.Greater(t, fewer, 30)
}
