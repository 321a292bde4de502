package ops_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// onHostAndDevices also runs the kernels of older GPUs.
func onHostAndDevices(t *testing.T, test func(t *testing.T, open func() *machine.Device)) {
	t.Run("host", func(t *testing.T) { test(t, machine.NewHost) })
	t.Run(simulated.name, func(t *testing.T) { test(t, func() *machine.Device { return machine.NewDevice(newSimulator()) }) })
	for _, major := range []int{9, 8} {
		t.Run(fmt.Sprint("cuda-", major), func(t *testing.T) {
			defer gpuToPretendWith(t).Pretend(major)()
			test(t, func() *machine.Device { return rawGPU(t) })
		})
	}
}

// runSkipping runs a trial without some passes, and also returns the program.
func runSkipping(t *testing.T, c trial, d *machine.Device, skip ...string) (results [][]float64, program string) {
	c.once = true
	o := c.run(t, backend{start: func(t *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
		vm := newMachine(t, d, g, machine.Config{Unpooled: true, Skip: skip})
		program = vm.String()
		return vm
	}})
	for _, v := range append(o.outputs, o.grads...) {
		results = append(results, floats(v))
	}
	return results, program
}

// betweenMergedHeads is c on tensors of shape [batch, seq, heads·dim].
func (c attentionCase) betweenMergedHeads() trial {
	split := c.trial()
	return trial{wrt: 3, upstream: split.upstream, inputs: []gorgonia.Value{
		valueOf(c.dt, c.q, c.batch, c.queries, c.heads*c.dim),
		valueOf(c.dt, c.k, c.batch, c.keys, c.keyHeads*c.dim), valueOf(c.dt, c.v, c.batch, c.keys, c.keyHeads*c.dim),
	}, build: func(in []*node) []*node {
		heads := []*node{must(ops.SplitHeads(in[0], c.heads)), must(ops.SplitHeads(in[1], c.keyHeads)), must(ops.SplitHeads(in[2], c.keyHeads))}
		return []*node{must(ops.MergeHeads(split.build(heads)[0]))}
	}}
}

func TestAttentionThroughStridesGivesTheBitsOfCopies(t *testing.T) {
	onHostAndDevices(t, func(t *testing.T, open func() *machine.Device) {
		for _, dt := range []tensor.Dtype{tensor.Float32, tensor.Float64, half.Float16, half.BFloat16} {
			for seed, c := range []attentionCase{
				{batch: 2, heads: 4, keyHeads: 2, queries: 70, keys: 270, dim: 64, causal: "bottom right"},
				{batch: 3, heads: 3, keyHeads: 3, queries: 9, keys: 5, dim: 21},
				{batch: 2, heads: 2, keyHeads: 1, queries: 66, keys: 20, dim: 128, addShape: []int{2, 2, 1, 20}},
				{batch: 1, heads: 2, keyHeads: 2, queries: 10, keys: 10, dim: 200, causal: "top left"},
			} {
				t.Run(fmt.Sprint(dt, "-", c.dim), func(t *testing.T) {
					c.dt = dt
					merged := c.drawn(seed).betweenMergedHeads()
					want, before := runSkipping(t, merged, open(), "strides")
					got, after := runSkipping(t, merged, open())
					require.Equal(t, want, got, c)
					require.Regexp(t, `copy\(.* by `, before)
					require.NotRegexp(t, `copy\(input`, after)
				})
			}
		}
	})
}

// layerTrial applies layers in the type dt to x, and differentiates with respect to that and to the parameters.
func layerTrial(dt tensor.Dtype, params *nn.Params, layer nn.Layer, shape ...int) func(t *testing.T, d *machine.Device, skip ...string) ([][]float64, string) {
	return func(t *testing.T, d *machine.Device, skip ...string) (results [][]float64, program string) {
		r, g := seeded(1), gorgonia.NewGraph()
		x := leaf(g, "x", randomValue(r, dt, 1, shape...))
		y := must(layer.Forward(x))
		cost := trial{upstream: [][]float64{normals(r, kernel.Product(y.Shape()), 1)}}.cost([]*node{y})
		var output gorgonia.Value
		gorgonia.Read(y, &output)
		wrt := append(params.Nodes(g), x)
		get(gorgonia.Grad(cost, wrt...))
		vm := newMachine(t, d, g, machine.Config{Skip: skip})
		defer func() { require.NoError(t, vm.Close()) }()
		require.NoError(t, vm.RunAll())
		var grads []float64 // together, since that of the keys' bias is only rounding error
		for _, n := range wrt[:len(wrt)-1] {
			grads = append(grads, floats(get(n.Grad()))...)
		}
		return [][]float64{floats(output), floats(get(x.Grad())), grads}, vm.String()
	}
}

func TestLayersWithJoinedProductsAgreeWithSeparateOnes(t *testing.T) {
	attention := func(c nn.AttentionConfig) func(*nn.Params) nn.Layer {
		c.Width, c.Heads, c.Options = 32, 4, []ops.MaskOption{ops.WithCausal()}
		return func(p *nn.Params) nn.Layer { return nn.Residual{get(nn.NewSelfAttention(p, "a", c))} }
	}
	onHostAndDevices(t, func(t *testing.T, open func() *machine.Device) {
		for name, c := range map[string]struct {
			layer  func(*nn.Params) nn.Layer
			joined []string // the shapes of the products, forward and for the weights
		}{
			"GPT-2":  {attention(nn.AttentionConfig{Bias: true}), []string{"[400 96] =", "[96 32] ="}},
			"Llama":  {attention(nn.AttentionConfig{KeyHeads: 2, Position: nn.Rotary{}}), []string{"[400 64] =", "[64 32] ="}},
			"SwiGLU": {func(p *nn.Params) nn.Layer { return get(nn.NewSwiGLU(p, "f", 32, 256)) }, []string{"[400 512] =", "[512 32] ="}},
		} {
			for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
				params := nn.NewParams(value.Compute(dt), 1)
				run := layerTrial(dt, params, c.layer(params), 8, 50, 32)
				want, before := run(t, open(), "fused calls", "products", "strides", "epilogues")
				got, after := run(t, open(), "fused calls") // which on a GPU would take products this small first
				for i := range want {
					requireNear(t, fmt.Sprint(name, " ", dt, " ", i), dt, got[i], want[i], 0)
				}
				if name == "SwiGLU" && !isHalf(dt) { // weights this wide are joined only where they are cast anyway
					require.NotContains(t, after, "concat")
					continue
				}
				for _, shape := range c.joined {
					require.NotContains(t, before, shape, name)
					require.Contains(t, after, shape, name)
				}
			}
		}
	})
}

func TestAnAdditionToAProductIsItsEpilogue(t *testing.T) {
	onHostAndDevices(t, func(t *testing.T, open func() *machine.Device) {
		for _, dt := range []tensor.Dtype{tensor.Float32, tensor.Float64} {
			for _, width := range []int{64, 21} { // cuBLASLt takes only the first
				r := seeded(width)
				inputs := []gorgonia.Value{randomValue(r, dt, 1, 40, 32), randomValue(r, dt, 1, 32, width), randomValue(r, dt, 1, 1, width), randomValue(r, dt, 1, 40, width)}
				for _, add := range []func(product *node, in []*node) *node{
					func(product *node, in []*node) *node {
						return must(gorgonia.BroadcastAdd(product, in[2], nil, []byte{0}))
					},
					func(product *node, in []*node) *node { return must(gorgonia.Add(in[3], product)) },
				} {
					c := trial{wrt: 2, inputs: inputs, upstream: [][]float64{normals(r, 40*width, 1)}, build: func(in []*node) []*node {
						return []*node{must(ops.SoftMax(add(must(gorgonia.Mul(in[0], in[1])), in), 1))}
					}}
					want, _ := runSkipping(t, c, open(), "epilogues")
					got, program := runSkipping(t, c, open())
					require.Contains(t, program, "then map{add(")
					for i := range want {
						requireNear(t, fmt.Sprint(dt, width), dt, got[i], want[i], 0)
					}
				}
			}
		}
	})
}
