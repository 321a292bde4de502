package program

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestEachLargeValueIsUsedUpBeforeTheNextIsMade(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 16, 16)
	large := []*Value{b.product(x, x, false), b.product(x, x, true)}
	result("y", b.binary(kernel.Add, b.sum(large[0]), b.sum(large[1])))
	requireText(t, Schedule(b.Program),
		"%0 float32[16 16] = product(x, x)",
		"%1 float32[16] = sum(%0)",
		"%2 float32[16 16] = product(x, x)",
		"%3 float32[16] = sum(%2)",
		"y float32[16] = map{add(x0, x1)}(%1, %3)")
}

func TestOrderedInstructionsKeepTheirOrder(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 16, 16)
	first, second := b.effect("first", x), b.effect("second", x)
	result("y", b.binary(kernel.Add, b.sum(second), b.sum(first)))
	require.Regexp(t, `(?s)first.*second`, Schedule(b.Program).String())
}
