package program

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// randomProgram works on 8×8 values of mixed types.
func randomProgram(r *rand.Rand) Program {
	b := newBuilder()
	square := []int{8, 8}
	values := []*Value{b.input("x", square...), b.input("y", square...)}
	pick := func() *Value { return values[max(len(values)-1-int(r.ExpFloat64()*4), 0)] }
	for i := range 5 + r.IntN(60) {
		x, y := pick(), pick()
		b.t = x.Type
		var v *Value
		switch r.IntN(12) {
		case 0:
			v = b.view(b.sum(x), 0, square, [][]int{{0, 1}, {1, 0}, {0, 0}}[r.IntN(3)])
		case 1:
			v = b.view(x, 0, square, []int{1, 8})
		case 2:
			v = b.view(x, r.IntN(8), square, []int{r.IntN(4), r.IntN(4)})
		case 3:
			v = b.reshape(x, square...)
		case 4:
			v = b.unary(kernel.Tanh, b.product(x, x, r.IntN(2) == 0))
		case 5:
			v = b.effect("effect", x)
		case 6:
			b.t = []kernel.Type{kernel.Float32, kernel.BFloat16, kernel.Float16}[r.IntN(3)]
			v = b.add(Map{kernel.Identity, []View{{}}}, square, x)
		case 7, 8:
			v = b.unary([]kernel.UnaryFunc{kernel.Tanh, kernel.Neg, kernel.Sigmoid}[r.IntN(3)], x)
		default:
			v = b.binary([]kernel.BinaryFunc{kernel.Add, kernel.Sub, kernel.Mul}[r.IntN(3)], x, b.unary(kernel.Tanh, y))
		}
		if r.IntN(8) == 0 {
			result(fmt.Sprint("result", i), v)
		}
		values = append(values, v)
	}
	result("last", values[len(values)-1])
	return b.Program
}

func TestNoPassChangesABitOrItsArgument(t *testing.T) {
	halved := func(p Program) Program {
		if fitted, err := Recompute(p, Plan(p).Intermediate()/2, 10); err == nil {
			return fitted
		}
		return p
	}
	passes := []func(Program) Program{DropDeadCode, FoldViews, Schedule, Fuse, halved}
	for seed := range uint64(300) {
		r := rand.New(rand.NewPCG(seed, 1))
		p := randomProgram(r)
		want := run(t, p)
		for range 5 {
			before := p.String()
			next := passes[r.IntN(len(passes))](p)
			require.Equal(t, before, p.String(), "seed %d", seed)
			require.Equal(t, want, run(t, next), "seed %d:\n%v\nbecame\n%v", seed, p, next)
			p = next
		}
	}
}
