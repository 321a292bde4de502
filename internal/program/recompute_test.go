package program

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// layers is a deep network's forward pass, and one that goes back over its values. Every fourth layer may have an effect.
func layers(depth int, effects bool) Program {
	b := newBuilder()
	w := b.input("w", 8, 8)
	kept := []*Value{b.input("x", 64, 8)}
	for i := range depth {
		y := b.unary(kernel.Tanh, b.product(kept[i], w, false))
		if effects && i%4 == 0 {
			y = b.effect("effect", y)
		}
		kept = append(kept, y)
	}
	gradient := b.input("upstream", 64, 8)
	for i := depth; i > 0; i-- {
		gradient = b.binary(kernel.Mul, gradient, kept[i])
		result(fmt.Sprint("dw", i), b.sum(gradient))
		gradient = b.product(gradient, w, false)
	}
	result("dx", gradient)
	return b.Program
}

func TestAThirdOfTheMemoryCostsUnderOneMoreForwardPass(t *testing.T) {
	const depth = 36
	p := layers(depth, false)
	limit := Plan(p).Intermediate() / 3
	fitted, err := Recompute(p, limit, 10)
	require.NoError(t, err)
	require.LessOrEqual(t, Plan(fitted).Intermediate(), limit)
	require.LessOrEqual(t, len(fitted)-len(p), 2*depth)
	require.Equal(t, run(t, p), run(t, fitted))
}

func TestAProgramThatFitsIsLeftAlone(t *testing.T) {
	p := layers(4, false)
	fitted, err := Recompute(p, Plan(p).Intermediate(), 10)
	require.NoError(t, err)
	require.Equal(t, p.String(), fitted.String())
}

func TestTheLeastLimitThatAnErrorNamesFitsAndNoLess(t *testing.T) {
	for _, effects := range []bool{false, true} {
		p := layers(16, effects)
		_, err := Recompute(p, 1, 10)
		require.ErrorContains(t, err, "the memory limit is 1 bytes, and even with recomputation the graph needs ")
		least, _ := strconv.Atoi(err.Error()[strings.LastIndex(err.Error(), " ")+1:])
		require.Less(t, least, Plan(p).Intermediate()/2)
		_, err = Recompute(p, least-1, 10)
		require.ErrorContains(t, err, fmt.Sprint("needs ", least))
		fitted, err := Recompute(p, least, 10)
		require.NoError(t, err)
		require.Equal(t, strings.Count(p.String(), "effect"), strings.Count(fitted.String(), "effect"))
		require.Equal(t, run(t, p), run(t, fitted))
	}
}
