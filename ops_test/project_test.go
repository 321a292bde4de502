package ops_test

import (
	"errors"
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// decodingBlock is a transformer's block, in which a GPU's decoder finds each way to finish a projection.
type decodingBlock struct {
	dt                 tensor.Dtype
	width, dim, hidden int
	transposed         bool
}

const mostDecodedRows = 300

// build gives the results of the first tokens of one sequence, which are the same for any number.
func (c decodingBlock) build(rows int) *node {
	const heads = 3
	g, params := gorgonia.NewGraph(), nn.NewParams(c.dt, 1)
	linear := func(name string, in, out int) nn.Layer {
		if !c.transposed {
			return get(nn.NewLinear(params, name, in, out))
		}
		return &nn.Linear{Weight: get(nn.NewLinearWithoutBias(params, name, out, in)).Weight, Transposed: true}
	}
	x := leaf(g, "x", valueOf(c.dt, normals(seeded(1), rows*c.width, 1), rows, 1, c.width))
	pages := mostDecodedRows/ops.PageSize + 1
	at := ops.Places{
		Positions: leaf(g, "positions", labelsOf(mappedInts(rows, func(i int) int { return i }), rows, 1)),
		Sequences: leaf(g, "sequences", labelsOf(make([]int, rows), rows, 1)),
		Pages:     leaf(g, "pages", labelsOf(seeded(2).Perm(pages), 1, pages)),
	}
	turn := nn.RotaryAt{Positions: at.Positions, Frequencies: get(ops.PlainFrequencies(c.dim-2, 100)), Options: []ops.RotaryOption{ops.WithInterleaved()}}
	split := func(name string, heads int) nn.Layer {
		return nn.Sequential{linear(name, c.width, heads*c.dim), nn.SplitHeads{Heads: heads}}
	}
	normalised := func(name string, heads int) *node {
		return must(nn.Sequential{split(name, heads), get(nn.NewRMSNorm(params, name+" norm", c.dim)), turn}.Forward(x))
	}
	attended := must(ops.CachedAttention(normalised("q", heads), normalised("k", 1), must(split("v", 1).Forward(x)), get(ops.NewKVCache(c.dt, pages, 1, c.dim)), at))
	return must(nn.Sequential{
		nn.MergeHeads{}, linear("o", heads*c.dim, c.width), nn.Add{Term: x}, get(nn.NewLayerNorm(params, "norm", c.width)),
		nn.GLU{Gate: linear("gate", c.width, c.hidden), Up: linear("up", c.width, c.hidden), Down: linear("down", c.hidden, c.width), Activation: ops.SwiGLU},
	}.Forward(attended))
}

func decode(t *testing.T, y *node) []float64 {
	t.Helper()
	d, spec := rawGPU(t), value.SpecOf(y)
	decoder, host := get(machine.NewDecoder(d, y.Graph(), y)), spec.NewHost()
	for range 3 { // as it is, captured, and replayed
		require.NoError(t, d.Use(func() error { return errors.Join(decoder.Start(), d.Download(host, decoder.BufferOf(y)), d.Sync()) }))
	}
	require.NoError(t, decoder.Close())
	return floats(spec.Wrap(host))
}

func TestProjectionsTakeInWhatFollowsThemForAnyRows(t *testing.T) {
	for _, rows := range []int{1, 9} {
		y := decodingBlock{half.BFloat16, 16, 8, 24, false}.build(rows)
		decoder := get(machine.NewDecoder(machine.NewDevice(newSimulator()), y.Graph(), y))
		work := regexp.MustCompile(`project[a-z ]*|MatMul|Norm|Pairs|CachedAttention|swiglu`).FindAllString(decoder.String(), -1)
		require.Equal(t, []string{"project and attention", "project and norm", "project and gate", "project"}, work, decoder.String())
	}
}

func TestProjectionsFollowTheCPUAndHaveTheSameBitsForAnyRows(t *testing.T) {
	onEachGeneration(t, []backend{onGPUUnpooled}, func(t *testing.T, _ backend) {
		for _, c := range []decodingBlock{
			{half.BFloat16, 264, 24, 520, false}, {half.Float16, 264, 72, 520, true}, {half.Float16, 18, 6, 7, false}, {tensor.Float32, 264, 24, 130, true},
		} {
			onCPU := c.build(mostDecodedRows)
			require.NoError(t, planned.start(t, onCPU.Graph(), nil).RunAll())
			all := decode(t, c.build(mostDecodedRows))
			requireNear(t, fmt.Sprint(c), c.dt, all, floats(onCPU.Value()), 0)
			for _, rows := range []int{1, 9, 33, 65} {
				require.Equal(t, all[:rows*c.width], decode(t, c.build(rows)), "%v with %d rows", c, rows)
			}
		}
	})
}
