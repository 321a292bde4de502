package program

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestAGatedLayerHasOneProductForEachPurpose(t *testing.T) {
	const rows, width, hidden = 5, 8, 264
	for _, b := range []*builder{{t: kernel.BFloat16}, {t: kernel.Float16}} {
		x := b.input("x", rows, width)
		wGate, wUp := b.master("gate", hidden, width), b.master("up", hidden, width)
		gate, up := b.multiply(x, wGate, false, true), b.multiply(x, wUp, false, true)
		result("y", b.cast(b.sum(b.binary(kernel.Mul, b.unary(kernel.Tanh, gate), up)), kernel.Float32))
		dy := b.multiply(x, b.input("down", width, hidden), false, false)
		dGate := b.binary(kernel.Mul, b.binary(kernel.Mul, dy, up), b.unary(kernel.Cos, gate))
		dUp := b.binary(kernel.Mul, dy, gate)
		result("dx", b.cast(b.binary(kernel.Add, b.multiply(dUp, wUp, false, false), b.multiply(dGate, wGate, false, false)), kernel.Float32))
		result("dUp", b.cast(b.multiply(dUp, x, true, false), kernel.Float32))
		result("dGate", b.cast(b.multiply(dGate, x, true, false), kernel.Float32))
		copying := Fuse(joinAndFold(b.Program))
		direct := WriteSideBySide(copying)
		require.Equal(t, []int{4, 2, 1}, []int{count(direct, "product"), count(copying, "concat"), count(direct, "concat")}, "%v", direct)
		require.Equal(t, run(t, copying), run(t, direct))
		requireClose(t, b.Program, direct, 1.0/128)
	}
}
