package program

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestValuesThatAreNotNeededTogetherShareMemory(t *testing.T) {
	b := newBuilder()
	w := b.input("w", 16, 16)
	y := w
	for range 10 {
		y = b.unary(kernel.Tanh, b.product(y, w, false))
	}
	result("y", y)
	arena := Plan(b.Program)
	require.Equal(t, 2*w.Bytes(), arena.Bytes)
	require.Equal(t, w.Bytes(), arena.Intermediate())
}

func TestAMapDoesNotWriteOverWhatItReadsOutOfOrder(t *testing.T) {
	b := newBuilder()
	w := b.input("w", 16, 16)
	result("y", b.unary(kernel.Neg, b.view(b.product(w, w, false), 0, []int{16, 16}, []int{1, 16})))
	folded := FoldViews(b.Program)
	require.Len(t, folded, 2)
	require.Equal(t, 2*w.Bytes(), Plan(folded).Bytes)
}
