package program

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestAChainAndItsGradientAreOnePassEach(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 4, 4)
	e := b.unary(kernel.Exp, x)
	y := b.unary(kernel.Tanh, e)
	result("total", b.sum(b.unary(kernel.Square, y)))
	upstream := b.product(x, x, false)
	result("dx", b.binary(kernel.Mul, b.binary(kernel.Mul, upstream, y), e))
	fused := Fuse(b.Program)
	requireText(t, fused,
		"%0 float32[4 4] = map{square(tanh(exp(x0)))}(x)",
		"total float32[4] = sum(%0)",
		"%1 float32[4 4] = product(x, x)",
		"dx float32[4 4] = map{t0 = exp(x1); mul(mul(x0, tanh(t0)), t0)}(%1, x)")
	require.Equal(t, run(t, b.Program), run(t, fused))
}

func TestMapsThatShareAnInputAreJoined(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 8)
	result("a", b.unary(kernel.Exp, x))
	result("b", b.unary(kernel.Neg, x))
	requireText(t, Fuse(b.Program), "a float32[8], b float32[8] = map{exp(x0), neg(x0)}(x)")
}

func TestAJoinedChainRoundsWhereItsHalfValuesWere(t *testing.T) {
	b := &builder{t: kernel.BFloat16}
	result("y", b.unary(kernel.Square, b.unary(kernel.Exp, b.input("x", 100))))
	fused := Fuse(b.Program)
	requireText(t, fused, "y bfloat16[100] = map{square(bfloat16(exp(x0)))}(x)")
	require.Equal(t, run(t, b.Program), run(t, fused))
}

func TestALongChainIsCutToWhatABackEndTakes(t *testing.T) {
	b := newBuilder()
	y := b.input("x", 8)
	for range 3 * kernel.MaxMapTerms {
		y = b.unary(kernel.Tanh, y)
	}
	result("y", y)
	fused := Fuse(b.Program)
	require.Len(t, fused, 4)
	require.Equal(t, run(t, b.Program), run(t, fused))
}

func TestASumOfGradientsDoesNotHoldAllItsTerms(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 16, 16)
	total := b.product(x, x, false)
	for range 20 {
		total = b.binary(kernel.Add, total, b.product(x, x, false))
	}
	result("total", total)
	require.LessOrEqual(t, peak(Fuse(b.Program)), 3*x.Bytes())
}
