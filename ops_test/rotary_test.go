package ops_test

import (
	"fmt"
	"math"
	"math/big"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/grad/native"
	"github.com/fusegrad/fusegrad/ops"
)

type rotaryCase struct {
	shape       []int // batch, heads, seq, dim
	positions   []int // for the whole batch, or for each row
	frequencies []float64
	interleaved bool
	factor      float64
}

func drawRotary(d dice) rotaryCase {
	c := rotaryCase{shape: []int{1 + d.IntN(3), d.size(9), oneOf(d, 1, d.size(70)), 1 + d.size(130)}, interleaved: d.IntN(2) == 0, factor: oneOf(d, 1, 1.25)}
	first := oneOf(d, 0, 1_000_000, 1<<40)
	c.positions = mappedInts(oneOf(d, 1, c.shape[0])*c.shape[2], func(i int) int { return oneOf(d, first+i, first+i, d.IntN(100)) })
	c.frequencies = rounded(tensor.Float32, get(ops.PlainFrequencies(2*oneOf(d, c.shape[3]/2, 1+d.IntN(c.shape[3]/2)), 1e4)))
	return c
}

// exactTurn reduces the angle in 200 bits, where no position loses any of its digits.
func exactTurn(position int, frequency float64) (sine, cosine float64) {
	const precision = 200
	circle, _, _ := big.ParseFloat("6.283185307179586476925286766559005768394338798750211641949889", 10, precision, big.ToNearestEven)
	angle := new(big.Float).SetPrec(precision).Mul(big.NewFloat(float64(position)), big.NewFloat(frequency))
	turns, _ := new(big.Float).Quo(angle, circle).Int(nil)
	rest, _ := angle.Sub(angle, new(big.Float).Mul(circle, new(big.Float).SetInt(turns))).Float64()
	return math.Sincos(rest)
}

// turned gives the result if sign is 1, and the gradient if it is −1.
func (c rotaryCase) turned(x []float64, sign float64) []float64 {
	y, heads, seq, dim, pairs := slices.Clone(x), c.shape[1], c.shape[2], c.shape[3], len(c.frequencies)
	for token := range c.shape[0] * seq {
		for j, frequency := range c.frequencies {
			sine, cosine := exactTurn(c.positions[token%len(c.positions)], frequency)
			for head := range heads {
				row := ((token/seq*heads+head)*seq + token%seq) * dim
				a, b := row+j, row+j+pairs
				if c.interleaved {
					a, b = row+2*j, row+2*j+1
				}
				y[a], y[b] = c.factor*(x[a]*cosine-sign*x[b]*sine), c.factor*(x[b]*cosine+sign*x[a]*sine)
			}
		}
	}
	return y
}

func (c rotaryCase) check(t *testing.T, b backend, d dice) {
	t.Helper()
	x, opts := randomValue(d.Rand, d.dt, 1, c.shape...), []ops.RotaryOption{ops.WithAttentionFactor(c.factor)}
	if c.interleaved {
		opts = append(opts, ops.WithInterleaved())
	}
	positions := labelsOf(c.positions, len(c.positions))
	if len(c.positions) > c.shape[2] {
		positions = labelsOf(c.positions, c.shape[0], c.shape[2])
	}
	dy := rounded(d.dt, normals(d.Rand, x.Size(), 1))
	o := trial{
		inputs: []gorgonia.Value{x, positions, valueOf(oneOf(d, floatTypes...), c.frequencies, len(c.frequencies))}, upstream: [][]float64{dy},
		build: func(in []*node) []*node { return []*node{must(ops.RotaryAt(in[0], in[1], in[2], opts...))} },
	}.run(t, b)
	what := fmt.Sprint(d.dt, c.shape, len(c.frequencies), c.interleaved)
	requireNear(t, what, d.dt, floats(o.outputs[0]), c.turned(floats(x), 1), 0)
	requireNear(t, "the gradient of "+what, d.dt, floats(o.grads[0]), c.turned(dy, -1), 0)
}

func TestRotaryAtAgainstItsReference(t *testing.T) {
	onEach(t, append(kernelBackends(), halfTape, planned, simulated, onGPU), func(t *testing.T, b backend) {
		for seed := range seeds(b, 32) {
			d := dice{seeded(seed), allTypes[seed%4]}
			drawRotary(d).check(t, b, d)
		}
	})
}

func TestRotaryAtOnRowsOfWholeVectors(t *testing.T) {
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for seed := range 16 {
			d := dice{seeded(seed), allTypes[seed%4]}
			c := rotaryCase{shape: []int{2, 3, 2, 64}, positions: []int{5, 6, 70, 1}, interleaved: seed/4%2 == 0, factor: 1}
			c.frequencies = rounded(tensor.Float32, get(ops.PlainFrequencies(64>>(seed/8), 1e4)))
			c.check(t, b, d)
		}
	})
}

func TestRotaryAtAgainstTheNativeGraph(t *testing.T) {
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		checkGradient(t, b,
			func(in ...*node) (*node, error) {
				frequencies := gorgonia.NewConstant(valueOf(tensor.Float64, get(ops.PlainFrequencies(8, 100)), 4))
				return ops.RotaryAt(in[0], gorgonia.NewConstant(labelsOf([]int{3, 4, 5}, 3)), frequencies)
			},
			func(in ...*node) (*node, error) { return native.Rotary(in[0], 100, 3) },
			varied(randomValue(seeded(1), tensor.Float64, 1, 2, 2, 3, 8)))
	})
}

func TestPositionsFollowDocumentsFromRunToRun(t *testing.T) {
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		ids, x := unbound(g, "ids", tensor.Int, 2, 3), leaf(g, "x", valueOf(tensor.Float64, slices.Repeat([]float64{1, 0}, 6), 2, 1, 3, 2))
		y := must(ops.RotaryAt(x, must(ops.DocumentPositions(ids)), leaf(g, "frequency", valueOf(tensor.Float64, []float64{1}, 1))))
		vm := b.start(t, g, nil)
		for _, c := range [][2][]int{{{7, 7, 7, 7, 7, 3}, {0, 1, 2, 0, 1, 0}}, {{1, 2, 2, 5, 5, 5}, {0, 0, 1, 0, 1, 2}}} {
			require.NoError(t, gorgonia.Let(ids, labelsOf(c[0], 2, 3)))
			require.NoError(t, vm.RunAll())
			for i, position := range c[1] {
				require.InDeltaSlice(t, []float64{math.Cos(float64(position)), math.Sin(float64(position))}, floats(y.Value())[2*i:][:2], 1e-15)
			}
			vm.Reset()
		}
	})
}

func TestScaledFrequencies(t *testing.T) {
	// In 64 positions, these make 10.2, 3.2, 1.02 and 0.32 turns.
	plain := []float64{1, math.Sqrt(0.1), 0.1, math.Sqrt(0.001)}
	slowedBy4 := func(shares ...float64) []float64 {
		return mapped(plain, func(i int, f float64) float64 { return f * (1 - 0.75*shares[i]) })
	}
	share := func(i int) float64 { return (4 - 32*plain[i]/math.Pi) / 3 }
	for i, c := range [][2][]float64{
		{plain, get(ops.PlainFrequencies(8, 100))},
		{slowedBy4(1, 1, 1, 1), get(ops.LinearFrequencies(8, 100, 4))},
		{slowedBy4(0, share(1), share(2), 1), get(ops.Llama3Frequencies(8, 100, ops.Llama3Scaling{Factor: 4, LowFrequencyFactor: 1, HighFrequencyFactor: 4, OriginalLength: 64}))},
		{slowedBy4(0, 1.0/3, 2.0/3, 1), get(ops.YaRNFrequencies(8, 100, ops.YaRNScaling{Factor: 4, OriginalLength: 64}))},
	} {
		require.InEpsilonSlice(t, c[0], c[1], 1e-14, i)
	}
	require.InDelta(t, 1.1386294361, ops.YaRNAttentionFactor(4, 1), 1e-10)
}

func TestRotaryAtNamesBadInput(t *testing.T) {
	g := gorgonia.NewGraph()
	x, two := leaf(g, "x", randomValue(seeded(1), tensor.Float32, 1, 2, 1, 2, 4)), leaf(g, "two", valueOf(tensor.Float32, []float64{1, 0.5}, 2))
	positions := leaf(g, "positions", labelsOf([]int{0, 1, -3, 1}, 2, 2))
	for message, err := range map[string]error{
		"ops.RotaryAt: positions has shape [3]; for x of shape [2 1 2 4], want [2 2] or [2]": errorOf(ops.RotaryAt(x, unbound(g, "a", tensor.Int, 3), two)),
		"ops.RotaryAt: frequencies is float32 [3]; for rows of 4":                            errorOf(ops.RotaryAt(x, positions, unbound(g, "b", tensor.Float32, 3))),
		"ops.RotaryAt: frequencies is nil":                                                   errorOf(ops.RotaryAt(x, positions, nil)),
		"ops.RotaryAt: positions":                                                            errorOf(ops.RotaryAt(x, two, two)),
		"ops.RotaryAt: the attention factor is NaN":                                          errorOf(ops.RotaryAt(x, positions, two, ops.WithAttentionFactor(nan))),
		"ops.PlainFrequencies: dim is 3":                                                     errorOf(ops.PlainFrequencies(3, 10)),
		"ops.LinearFrequencies: the factor is 0":                                             errorOf(ops.LinearFrequencies(4, 10, 0)),
		"ops.YaRNFrequencies: OriginalLength is 0":                                           errorOf(ops.YaRNFrequencies(4, 10, ops.YaRNScaling{Factor: 2})),
	} {
		require.ErrorContains(t, err, message)
	}
	g = gorgonia.NewGraph()
	must(ops.RotaryAt(leaf(g, "x", x.Value()), leaf(g, "positions", positions.Value()), leaf(g, "two", two.Value())))
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		require.ErrorContains(t, b.start(t, g, nil).RunAll(), "ops.RotaryAt: position -3, of token 0 in row 1, is negative")
	})
}
