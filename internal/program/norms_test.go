package program

import (
	"fmt"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (b *builder) gain(x *Value) *Value {
	gain := b.input("gain", x.Shape[1])
	gain.Type = b.t.Compute()
	return gain
}

func (b *builder) norm(x, gain *Value) *Value {
	return b.add(testOp{"norm", func(reads, writes []kernel.Buffer) kernel.Call {
		return kernel.Norm{Width: gain.Len(), Centred: true, Epsilon: 1e-5, X: reads[0], Gain: reads[1], Y: writes[0]}
	}}, x.Shape, x, gain)
}

func (b *builder) normGrad(x, dy *Value) (dx, dGain *Value) {
	gain := b.gain(x)
	dx, dGain = &Value{Type: b.t, Shape: x.Shape}, &Value{Type: gain.Type, Shape: gain.Shape}
	b.Program = append(b.Program, Instruction{Reads: []*Value{x, gain, dy}, Writes: []*Value{dx, dGain},
		Op: testOp{"normGrad", func(reads, writes []kernel.Buffer) kernel.Call {
			c := kernel.Norm{Width: gain.Len(), Centred: true, Epsilon: 1e-5, X: reads[0], Gain: reads[1]}
			return kernel.NormGrad{Norm: c, DY: reads[2], DX: writes[0], DGain: writes[1]}
		}},
	})
	return dx, dGain
}

func fuseNorms(p Program) Program {
	return FuseSumsIntoNormGradients(FuseAddsIntoNormGradients(FuseAddsIntoNorms(p)))
}

// residualBlock has temporaries for addends, so that the fused calls work in place.
func residualBlock(t kernel.Type, rows, width int) Program {
	b := &builder{t: t}
	x, dy := b.input("x", rows, width), b.input("dy", rows, width)
	sum := b.binary(kernel.Add, x, b.unary(kernel.Sin, x))
	result("y", b.norm(sum, b.gain(x)))
	dSum := b.unary(kernel.Cos, dy)
	dx, dGain := b.normGrad(sum, dy)
	result("dGain", dGain)
	result("dBias", b.sum(result("dx", b.binary(kernel.Add, dSum, dx))))
	return b.Program
}

func TestNormsTakeInResidualAddsAndABiasGradient(t *testing.T) {
	p := residualBlock(kernel.Float32, 3, 4)
	before := p.String()
	var ops []string
	for _, in := range fuseNorms(p) {
		ops = append(ops, in.Op.String())
	}
	require.Equal(t, []string{"map{sin(x0)}", "add+norm", "map{cos(x0)}", "normGrad+add+sum"}, ops)
	require.Equal(t, before, p.String())
	require.Equal(t, fuseNorms(p).String(), fuseNorms(fuseNorms(p)).String())
}

func TestFusedNormsKeepTheBitsInNoMoreMemory(t *testing.T) {
	for _, stored := range []kernel.Type{kernel.BFloat16, kernel.Float16, kernel.Float32, kernel.Float64} {
		for _, shape := range [][2]int{{1, 1}, {5, 37}, {300, 768}, {3, 9001}} {
			t.Run(fmt.Sprint(stored, shape), func(t *testing.T) {
				p := residualBlock(stored, shape[0], shape[1])
				added := FuseAddsIntoNormGradients(FuseAddsIntoNorms(p))
				require.Len(t, added, len(p)-2)
				require.LessOrEqual(t, peak(added), peak(p))
				want := run(t, p)
				require.Equal(t, want, run(t, added))

				got := run(t, FuseSumsIntoNormGradients(added))
				require.Equal(t, want["dx"], got["dx"])
				requireSumsNear(t, stored, want["dBias"], got["dBias"])
			})
		}
	}
}

func TestAFusedNormRunsWhereItsOperandsAllow(t *testing.T) {
	for name, c := range map[string]struct {
		build func(b *builder, x, z *Value)
		fewer int
	}{
		"the gain comes after the add": {func(b *builder, x, z *Value) {
			sum := b.binary(kernel.Add, x, z)
			result("y", b.norm(sum, b.sum(x)))
		}, 1},
		"the sum is read before the norm": {func(b *builder, x, z *Value) {
			sum := b.binary(kernel.Add, x, z)
			result("other", b.unary(kernel.Sin, sum))
			result("y", b.norm(sum, b.gain(x)))
		}, 1},
		"the gain comes from the sum": {func(b *builder, x, z *Value) {
			sum := b.binary(kernel.Add, x, z)
			result("y", b.norm(sum, b.sum(sum)))
		}, 0},
		"the gain is the sum": {func(b *builder, x, z *Value) {
			sum := b.binary(kernel.Add, x, z)
			result("y", b.norm(sum, sum))
		}, 0},
		"two norms share a sum": {func(b *builder, x, z *Value) {
			sum := result("sum", b.binary(kernel.Add, x, z))
			result("y", b.norm(sum, b.gain(x)))
			result("other", b.norm(sum, b.sum(x)))
		}, 1},
		"a value is added to itself": {func(b *builder, x, _ *Value) {
			x = b.unary(kernel.Sin, x)
			result("y", b.norm(b.binary(kernel.Add, x, x), b.gain(x)))
		}, 0},
		"a difference": {func(b *builder, x, z *Value) { result("y", b.norm(b.binary(kernel.Sub, x, z), b.gain(x))) }, 0},
		"a transposed addend": {func(b *builder, x, z *Value) {
			result("y", b.norm(b.binary(kernel.Add, x, b.view(z, 0, []int{4, 4}, []int{1, 4})), b.gain(x)))
		}, 0},
		"an addend of another type": {func(b *builder, x, z *Value) {
			z.Type = kernel.BFloat16
			result("y", b.norm(b.binary(kernel.Add, x, z), b.gain(x)))
		}, 0},
		"the residual comes after dx": {func(b *builder, x, z *Value) {
			dx, _ := b.normGrad(x, z)
			result("dx", b.binary(kernel.Add, dx, b.unary(kernel.Sin, z)))
		}, 1},
		"the residual is dy": {func(b *builder, x, z *Value) {
			dy := b.unary(kernel.Sin, z)
			dx, _ := b.normGrad(x, dy)
			result("dx", b.binary(kernel.Add, dx, dy))
		}, 1},
		"the residual needs the gain's gradient": {func(b *builder, x, z *Value) {
			dx, dGain := b.normGrad(x, z)
			result("dx", b.binary(kernel.Add, dx, b.norm(z, dGain)))
		}, 0},
		"dx is a result": {func(b *builder, x, z *Value) {
			dx, _ := b.normGrad(x, z)
			result("total", b.binary(kernel.Add, result("dx", dx), x))
		}, 0},
		"dx is added to itself": {func(b *builder, x, z *Value) {
			dx, _ := b.normGrad(x, z)
			result("dx", b.binary(kernel.Add, dx, dx))
		}, 0},
		"two gradients meet": {func(b *builder, x, z *Value) {
			first, _ := b.normGrad(x, z)
			second, _ := b.normGrad(z, x)
			result("dx", b.binary(kernel.Add, first, second))
		}, 1},
		"rows of another width are summed": {func(b *builder, x, z *Value) {
			dx, _ := b.normGrad(x, z)
			result("sum", b.sum(b.reshape(dx, 2, 8)))
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBuilder()
			c.build(b, b.input("x", 4, 4), b.input("z", 4, 4))
			p := FoldViews(b.Program)
			fused := fuseNorms(p)
			require.Len(t, fused, len(p)-c.fewer, fused.String())
			require.Equal(t, run(t, p), run(t, fused))
		})
	}
}

// requireSumsNear allows for another order of adding, where the terms do not cancel.
func requireSumsNear(t *testing.T, stored kernel.Type, want, got []byte) {
	t.Helper()
	elements := func(bytes []byte) kernel.Buffer {
		return kernel.Buffer{Type: stored, Len: len(bytes) / stored.Size(), Host: unsafe.Pointer(&bytes[0])}
	}
	rounding := map[kernel.Type]float64{kernel.BFloat16: 0x1p-7, kernel.Float16: 0x1p-10, kernel.Float32: 1e-6, kernel.Float64: 2e-15}[stored]
	for i := range elements(want).Len {
		require.InEpsilon(t, elements(want).Float(i), elements(got).Float(i), rounding)
	}
}
