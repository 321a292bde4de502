package program

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestAMapSumsTheRowsOfItsOutputs(t *testing.T) {
	for _, stored := range []kernel.Type{kernel.BFloat16, kernel.Float32, kernel.Float64} {
		// The scale repeats every 7 elements, which a row of 65 does not hold a whole number of times.
		for _, shape := range [][]int{{70, 64}, {1001, 65}, {77, 9000}} {
			t.Run(fmt.Sprint(stored, shape), func(t *testing.T) {
				b := &builder{t: stored}
				x := b.product(b.input("x", shape[0], 2), b.input("w", 2, shape[1]), false)
				scale := b.reshape(b.view(b.input("scale", 7), 0, []int{x.Len() / 7, 7}, []int{0, 1}), shape...)
				first := b.unary(kernel.Exp, b.binary(kernel.Mul, x, scale))
				result("not summed", b.unary(kernel.Sin, first))
				last := result("last", b.unary(kernel.Square, first))
				result("first sum", b.sum(first))
				result("last sum", b.sum(last))
				p := Fuse(FoldViews(b.Program))
				fused := FuseSumsIntoMaps(p)
				require.Len(t, fused, len(p)-2, fused.String())
				want, got := run(t, p), run(t, fused)
				for _, name := range []string{"last", "not summed"} {
					require.Equal(t, want[name], got[name], name)
				}
				requireSumsNear(t, stored, want["first sum"], got["first sum"])
				requireSumsNear(t, stored, want["last sum"], got["last sum"])
			})
		}
	}
}

func TestAMapThatSumsStillWorksInPlace(t *testing.T) {
	b := newBuilder()
	y := b.unary(kernel.Exp, b.product(b.input("x", 64, 2), b.input("w", 2, 64), false))
	result("sum", b.sum(y))
	fused := FuseSumsIntoMaps(b.Program)
	require.Len(t, fused, 2)
	require.Equal(t, peak(b.Program), peak(fused))
	requireSumsNear(t, b.t, run(t, b.Program)["sum"], run(t, fused)["sum"])
}

func TestAMapLeavesOtherSumsAlone(t *testing.T) {
	b := newBuilder()
	result("few rows", b.sum(b.unary(kernel.Exp, b.input("a", 63, 64))))
	result("short rows", b.sum(b.unary(kernel.Exp, b.input("b", 64, 63))))
	result("of a copy", b.sum(b.view(b.input("c", 64, 64), 0, []int{64, 64}, []int{1, 64})))
	y := b.unary(kernel.Exp, b.input("d", 128, 64))
	for name, c := range map[string]kernel.Reduce{
		"maxima":       {Lines: kernel.Along(y.Shape, 0), Max: true},
		"of each half": {Lines: kernel.Lines{Outer: 2, Length: 64, Inner: 64}},
		"of a part":    {Lines: kernel.Lines{Outer: 1, Length: 127, Inner: 64}},
	} {
		result(name, b.add(testOp{name, func(reads, writes []kernel.Buffer) kernel.Call {
			c := c
			c.X, c.Y = reads[0].Slice(0, c.Length*c.Count()), writes[0]
			return c
		}}, []int{c.Count()}, y))
	}
	require.Equal(t, b.String(), FuseSumsIntoMaps(b.Program).String())
}
