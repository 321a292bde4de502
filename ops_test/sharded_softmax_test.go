package ops_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// manyNormals repeats a prime number of draws, to be quick.
func manyNormals(seed int, dt tensor.Dtype, shape ...int) gorgonia.Value {
	spec, draws := value.Spec{Dtype: dt, Shape: shape}, kernel.Elements[byte](packed(randomValue(seeded(seed), dt, 1, 100_003)))
	data := spec.NewHost()
	for rest := kernel.Elements[byte](data); len(rest) > 0; {
		rest = rest[copy(rest, draws):]
	}
	return spec.Wrap(data)
}

type scaledOp func(x *node, scale float64, opts ...ops.MaskOption) (*node, error)

type attentionScores struct {
	x, upstream, mask gorgonia.Value
	kind              string
	scale             float64
}

func (s attentionScores) build(op scaledOp) (x, y *node) {
	g := gorgonia.NewGraph()
	var opts []ops.MaskOption
	switch s.kind {
	case "masked":
		opts = append(opts, ops.WithMask(leaf(g, "mask", s.mask)))
	case "causal":
		opts = append(opts, ops.WithCausal())
	}
	x = leaf(g, "x", s.x)
	return x, must(op(x, s.scale, opts...))
}

func (s attentionScores) run(t *testing.T, b backend, op scaledOp) (y, dx gorgonia.Value) {
	x, out := s.build(op)
	gorgonia.Read(out, &y)
	grads := get(gorgonia.Backpropagate(gorgonia.Nodes{out}, gorgonia.Nodes{leaf(x.Graph(), "upstream", s.upstream)}, gorgonia.Nodes{x}))
	vm := b.start(t, x.Graph(), nil)
	require.NoError(t, vm.RunAll())
	dx = grads[0].Value()
	require.NoError(t, vm.Close())
	return y, dx
}

// requireHalvesWithin looks only at the elements whose bits differ.
func requireHalvesWithin(t *testing.T, what string, got, want gorgonia.Value, allowed func(want float64) float64) {
	t.Helper()
	g, w := packed(got), packed(want)
	wantBits := kernel.Elements[uint16](w)
	for i, bits := range kernel.Elements[uint16](g) {
		if bits != wantBits[i] && !(math.Abs(g.Float(i)-w.Float(i)) <= allowed(w.Float(i))) {
			require.Failf(t, "out of tolerance", "%s, element %d: got %v, want %v", what, i, g.Float(i), w.Float(i))
		}
	}
}

func TestShardedSoftMaxGrid(t *testing.T) {
	heavy(t)
	shapes := []tensor.Shape{{32, 12, 128, 128}}
	if *large {
		shapes = append(shapes, tensor.Shape{64, 16, 1024, 1024})
	}
	onRanks(t, []int{2, 4}, func(w *dist.World) {
		if w.Size() == 1 && !forcesNCCL() {
			return
		}
		onEach(t, rankBackends(fastest()), func(t *testing.T, b backend) {
			for _, shape := range shapes {
				mask := tensor.New(tensor.Of(tensor.Bool), tensor.WithShape(shape[0], 1, shape[2], shape[3]))
				for i, r, hidden := 0, seeded(1), mask.Bools(); i < len(hidden); i++ {
					hidden[i] = r.IntN(4) == 0
				}
				for _, dt := range halfTypes {
					s := attentionScores{x: manyNormals(2, dt, shape...), upstream: manyNormals(3, dt, shape...), mask: mask}
					for _, s.kind = range []string{"scaled", "masked", "causal"} {
						for _, s.scale = range []float64{1, 3} {
							s.compareShards(t, b, w)
						}
					}
				}
			}
		})
	})
}

func (s attentionScores) compareShards(t *testing.T, b backend, w *dist.World) {
	dt := s.x.Dtype()
	wantY, wantDX := s.run(t, b, ops.ScaledSoftMax)
	gradientUnit := ulp(dt, largest(floatsIn(section(wantDX, 0, 1<<18))))
	for _, m := range meshes(w) {
		if m.Size("tp") == 4 {
			continue
		}
		for _, spec := range []dist.Spec{{"dp", "tp"}, {"dp", "", "", "tp"}} {
			p, what := get(m.Partition(s.x.Shape(), spec)), fmt.Sprint(s.kind, " ", s.scale, " ", dt, " ", m, spec)
			local := s
			local.x, local.upstream, local.mask = get(p.Shard(s.x)), get(p.Shard(s.upstream)), cut(m, s.mask, "dp")
			y, dx := local.run(t, b, p.ScaledSoftMax)
			requireHalvesWithin(t, what, y, get(p.Shard(wantY)), func(want float64) float64 { return ulp(dt, want) })
			requireHalvesWithin(t, what+" gradient", dx, get(p.Shard(wantDX)), func(float64) float64 { return 2 * gradientUnit })

			x, out := local.build(p.ScaledSoftMax)
			loss := must(p.Mean(out))
			get(gorgonia.Grad(loss, x))
			vm, want := b.start(t, x.Graph(), nil), once(w.Size(), 4)
			if len(spec) == 4 {
				perRow := once(m.Size("tp"), 4*kernel.Product(p.Shape()[:3]))
				want = plus(want, perRow, perRow, perRow)
			}
			sent := traffic(w, func() { require.NoError(t, vm.RunAll()) })
			if !forcesNCCL() {
				require.Equal(t, dist.Traffic{AllReduce: want}, sent, what)
			}
			require.InEpsilon(t, 1/float64(s.x.Shape()[3]), floats(loss.Value())[0], 1e-3, what)
			require.NoError(t, vm.Close())
		}
	}
}

func TestShardedSoftMaxOnUnevenAndHardInput(t *testing.T) {
	const batch, queries, keys = 5, 9, 70
	onRanks(t, []int{4}, func(w *dist.World) {
		r := seeded(6)
		scores, upstream := normals(r, batch*queries*keys, 3), randomValue(r, tensor.Float64, 1, batch, queries, keys)
		copy(scores, repeated(-inf, 2*keys-1)) // a row of nothing, and one that only the last rank sees
		copy(scores[3*keys:], repeated(-6e4, keys))
		scores[4*keys+2], scores[5*keys+60], scores[6*keys+40] = nan, inf, 500
		hide := randomValue(r, tensor.Float32, 1, batch, 1, keys)
		onEach(t, rankBackends(allBackends()), func(t *testing.T, b backend) {
			for i, dt := range allTypes {
				if isHalf(dt) && b.lisp {
					continue
				}
				x, add := valueOf(dt, scores, batch, queries, keys), randomValue(r, dt, 1, queries, keys)
				clear(kernel.Elements[byte](packed(add).Slice(3*keys, keys))) // float32 has no digits to add to −6e4
				for j, options := range []func(in []*node) []ops.MaskOption{
					func([]*node) []ops.MaskOption { return nil },
					func([]*node) []ops.MaskOption { return []ops.MaskOption{ops.WithCausal()} },
					func(in []*node) []ops.MaskOption {
						return []ops.MaskOption{ops.WithCausalBottomRight(), ops.WithMask(in[1])}
					},
					func(in []*node) []ops.MaskOption { return []ops.MaskOption{ops.WithAdditiveMask(in[2])} },
				} {
					run := func(op scaledOp, upstream gorgonia.Value, inputs ...gorgonia.Value) outcome {
						return trial{inputs: inputs, upstream: [][]float64{floats(upstream)}, build: func(in []*node) []*node {
							gorgonia.Must(gorgonia.Sum(must(ops.Cast(in[1], tensor.Float64)))) // the Lisp machine wants scalar roots
							gorgonia.Must(gorgonia.Sum(must(ops.Cast(in[2], tensor.Float64))))
							return []*node{must(op(in[0], []float64{1, -0.5, 0, 3}[(i+j)%4], options(in)...))}
						}}.run(t, b)
					}
					if (i+j)%4 == 2 {
						x = valueOf(dt, normals(r, len(scores), 1), batch, queries, keys) // since 0·Inf has no one meaning
					}
					want := run(ops.ScaledSoftMax, upstream, x, hide, add)
					if dt == tensor.Float32 { // or the errors of both sides would add up
						want = run(ops.ScaledSoftMax, upstream, valueOf(tensor.Float64, floats(x), x.Shape()...), hide, valueOf(tensor.Float64, floats(add), add.Shape()...))
					}
					for _, m := range meshes(w) {
						for _, spec := range []dist.Spec{{"dp", "", "tp"}, {"", "dp", "tp"}} {
							p := get(m.Partition(x.Shape(), spec))
							got := run(p.ScaledSoftMax, get(p.Shard(upstream)), get(p.Shard(x)), cut(m, hide, spec[0], "", "tp"), add)
							what := fmt.Sprint(j, dt, p)
							requireShard(t, what, p, got.outputs[0], want.outputs[0])
							requireShard(t, what+" gradient", p, got.grads[0], want.grads[0])
						}
					}
					x = valueOf(dt, scores, batch, queries, keys)
				}
			}
		})
	})
}

func requireShard(t *testing.T, what string, p dist.Partition, shard, whole gorgonia.Value) {
	t.Helper()
	requireClose(t, what, shard.Dtype(), floats(get(p.Gather(shard))), floats(whole))
}

func TestOnlyShardingTheLastAxisWarnsAndOnce(t *testing.T) {
	onRanks(t, []int{2}, func(w *dist.World) {
		var log bytes.Buffer
		defer slog.SetDefault(slog.Default())
		slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
		build := func(spec ...string) int {
			p := get(meshes(w)[0].Partition(tensor.Shape{2, 2, 4, 4}, spec))
			must(p.ScaledSoftMax(leaf(gorgonia.NewGraph(), "x", randomValue(seeded(1), tensor.Float32, 1, p.Shape()...)), 1))
			return strings.Count(log.String(), "Sharding the hidden dimension is not supported")
		}
		if forcesNCCL() {
			return
		}
		require.Zero(t, build("tp")+build("", "tp")+build("", "", "tp")+build("", "", "", "dp"))
		build("", "", "", "tp")
		require.Equal(t, int(truth(w.Size() > 1 && w.Rank() == 0)), build("dp", "", "", "tp"))
	})
}
