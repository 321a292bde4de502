package program

import (
	"testing"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestOnlyWhatAResultOrAStatementNeedsIsKept(t *testing.T) {
	b := newBuilder()
	x := b.input("x", 4, 4)
	b.sum(b.unary(kernel.Exp, x))
	result("y", b.unary(kernel.Neg, x))
	shown := b.sum(x)
	b.Program = append(b.Program, Instruction{Op: testOp{name: "print"}, Reads: []*Value{shown}, Ordered: true})
	requireText(t, DropDeadCode(b.Program),
		"y float32[4 4] = map{neg(x0)}(x)",
		"%0 float32[4] = sum(x)",
		"print(%0)")
}

func TestAMapLosesTheOutputsThatNothingReads(t *testing.T) {
	b := newBuilder()
	writes := []*Value{b.unary(kernel.Exp, b.input("x", 4)), result("y", b.unary(kernel.Neg, b.input("z", 4)))}
	requireText(t, DropDeadCode(Program{join(writes, b.Program...)}), "y float32[4] = map{neg(x0)}(z)")
}
