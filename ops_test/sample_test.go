package ops_test

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/stat/distuv"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/ops"
)

// sampledRow is one row of logits with its settings.
type sampledRow struct {
	logits                           []float64
	penalty, temperature, topP, minP float64
	topK, seed                       int
	history                          [4]int
}

func (r sampledRow) String() string {
	return fmt.Sprint(len(r.logits), " classes, penalty ", r.penalty, ", temperature ", r.temperature, ", top-k ", r.topK, ", top-p ", r.topP, ", min-p ", r.minP)
}

// probabilities applies the settings one after another, on sorted logits.
func (r sampledRow) probabilities() []float64 {
	logits := slices.Clone(r.logits)
	for _, id := range r.history {
		if id < 0 || r.penalty == 0 {
			break
		}
		logits[id] = min(r.logits[id]/r.penalty, r.logits[id]*r.penalty)
	}
	ids := mappedInts(len(logits), func(i int) int { return i })
	slices.SortStableFunc(ids, func(a, b int) int { return cmp.Compare(logits[b], logits[a]) })
	p := make([]float64, len(logits))
	if r.temperature == 0 {
		p[ids[0]] = 1
		return p
	}
	for _, id := range ids {
		if r.topK == 0 || r.topK > len(ids) || logits[id] >= logits[ids[r.topK-1]] {
			p[id] = math.Exp((logits[id] - logits[ids[0]]) / r.temperature)
		}
	}
	wanted, reached := cmp.Or(r.topP, inf)*total(p), 0.0
	for _, id := range ids {
		if reached >= wanted || p[id] < r.minP {
			p[id] = 0
		}
		reached += p[id]
	}
	sum := total(p)
	return mapped(p, func(_ int, v float64) float64 { return v / sum })
}

func trySampling(t *testing.T, b backend, dt tensor.Dtype, rows ...sampledRow) (ids []int32, logProbs []float64, err error) {
	t.Helper()
	g, n := gorgonia.NewGraph(), len(rows)
	number := func(name string, of func(sampledRow) float64) *node {
		return leaf(g, name, valueOf(tensor.Float64, mapped(make([]float64, n), func(i int, _ float64) float64 { return of(rows[i]) }), n))
	}
	var logits []float64
	for _, r := range rows {
		logits = append(logits, r.logits...)
	}
	seeds := leaf(g, "seeds", labelsOf(mappedInts(n, func(i int) int { return rows[i].seed }), n))
	sampled := get(ops.Sample(leaf(g, "logits", valueOf(dt, logits, n, len(logits)/n)), seeds, ops.Sampling{
		RepetitionPenalty: number("penalty", func(r sampledRow) float64 { return r.penalty }),
		History:           leaf(g, "history", labelsOf(mappedInts(4*n, func(i int) int { return rows[i/4].history[i%4] }), n, 4)),
		Temperature:       number("temperature", func(r sampledRow) float64 { return r.temperature }),
		TopK:              leaf(g, "top-k", labelsOf(mappedInts(n, func(i int) int { return rows[i].topK }), n)),
		TopP:              number("top-p", func(r sampledRow) float64 { return r.topP }),
		MinP:              number("min-p", func(r sampledRow) float64 { return r.minP }),
	}))
	if err := b.start(t, g, nil).RunAll(); err != nil {
		return nil, nil, err
	}
	return slices.Clone(sampled.IDs.Value().(*tensor.Dense).Int32s()), floats(sampled.LogProbs.Value()), nil
}

func sampleRows(t *testing.T, b backend, dt tensor.Dtype, rows ...sampledRow) (ids []int32, logProbs []float64) {
	t.Helper()
	ids, logProbs, err := trySampling(t, b, dt, rows...)
	require.NoError(t, err)
	return ids, logProbs
}

// requireDrawnFrom is Pearson's test, with the rare ids pooled. An id that cannot be drawn fails it alone.
func requireDrawnFrom(t *testing.T, p []float64, ids []int32, what string) {
	t.Helper()
	counts := make([]float64, len(p))
	for _, id := range ids {
		require.Positive(t, p[id], "%s: drew %d", what, id)
		counts[id]++
	}
	var statistic, bins, seen, expected float64
	for id := range p {
		seen, expected = seen+counts[id], expected+p[id]*float64(len(ids))
		if expected >= 20 {
			statistic, bins = statistic+(seen-expected)*(seen-expected)/expected, bins+1
			seen, expected = 0, 0
		}
	}
	require.Less(t, statistic, distuv.ChiSquared{K: bins}.Quantile(1-1e-5), what)
}

func TestSampleFollowsItsDistribution(t *testing.T) {
	const draws = 3000
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for i, r := range []sampledRow{
			{temperature: 1}, {temperature: 0.5}, {temperature: 3}, {temperature: 1, topK: 2}, {temperature: 2, topK: 40},
			{temperature: 1, topK: 1000}, {temperature: 1, topP: 0.5}, {temperature: 2, topP: 0.95}, {temperature: 1, minP: 0.1},
			{temperature: 1, penalty: 1.8}, {temperature: 1.5, penalty: 1.3, topK: 30, topP: 0.8, minP: 0.05},
		} {
			if isSlower(b) && i%5 != 0 {
				continue
			}
			dt := allTypes[i%len(allTypes)]
			r.logits = rounded(dt, normals(seeded(i), 300, 2))
			likeliest := slices.Index(r.logits, slices.Max(r.logits))
			r.history = [4]int{likeliest, 7, likeliest, -1}
			rows := slices.Repeat([]sampledRow{r}, draws)
			for j := range rows {
				rows[j].seed = j
			}
			ids, _ := sampleRows(t, b, dt, rows...)
			requireDrawnFrom(t, r.probabilities(), ids, r.String())
		}
	})
}

func TestSampleOnRandomRowsIsTheSameAloneAndInABatch(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	onEach(t, append(kernelBackends(), planned, simulated), func(t *testing.T, b backend) {
		for seed := range 16 {
			d := dice{seeded(seed), allTypes[seed%len(allTypes)]}
			classes, rows := oneOf(d, 1, 2, 127, 128, 129, 5000), make([]sampledRow, 8)
			for i := range rows {
				rows[i] = sampledRow{
					logits: rounded(d.dt, normals(d.Rand, classes, 3)), seed: d.Int(), history: [4]int{d.IntN(classes), 0, -1, classes},
					penalty: oneOf(d, 0, 1, 2.0), temperature: oneOf(d, 0, 0.7, 4), topK: oneOf(d, 0, 1, 5, 200), topP: oneOf(d, 0, 0.3, 0.9), minP: oneOf(d, 0, 0.2, 1),
				}
			}
			ids, logProbs := sampleRows(t, b, d.dt, rows...)
			for i, r := range rows {
				require.Positive(t, r.probabilities()[ids[i]], r.String())
				require.InDelta(t, statsOf(r.logits).logP(r.logits[ids[i]]), logProbs[i], 1e-5, r.String())
				id, logProb := sampleRows(t, b, d.dt, r)
				require.Equal(t, []any{ids[i], logProbs[i]}, []any{id[0], logProb[0]}, r.String())
			}
		}
	})
}

func TestSampleAtTheEdges(t *testing.T) {
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for what, c := range map[string]struct {
			row  sampledRow
			want []int32
		}{
			"a tie goes to the lower id":     {sampledRow{logits: []float64{1, 3, 3}}, []int32{1}},
			"top-k keeps a tie":              {sampledRow{logits: []float64{1, 3, 3}, temperature: 1, topK: 1}, []int32{1, 2}},
			"top-p that is just reached":     {sampledRow{logits: []float64{0, 0, 0, 0}, temperature: 1, topP: 0.5}, []int32{0, 1}},
			"one always stays":               {sampledRow{logits: []float64{1, 3, 2}, temperature: 1, topP: 1e-300, minP: 1}, []int32{1}},
			"−Inf is never drawn":            {sampledRow{logits: []float64{-inf, 0, -inf, 0}, temperature: 1e30, topK: 3}, []int32{1, 3}},
			"a tiny temperature":             {sampledRow{logits: []float64{1, 3, 2}, temperature: 1e-300}, []int32{1}},
			"huge logits":                    {sampledRow{logits: []float64{-3e38, 3e38, 0}, temperature: 1, topP: 0.9}, []int32{1}},
			"a penalty on a negative logit":  {sampledRow{logits: []float64{-1, -1.5}, penalty: 2, history: [4]int{0, -1}}, []int32{1}},
			"a penalty falls once on a word": {sampledRow{logits: []float64{3, 1}, penalty: 2}, []int32{0}},
			"NaN":                            {sampledRow{logits: []float64{1, nan, 2}}, []int32{-1}},
			"+Inf":                           {sampledRow{logits: []float64{1, inf}, temperature: 1}, []int32{-1}},
			"nothing but −Inf":               {sampledRow{logits: []float64{-inf, -inf}, temperature: 1}, []int32{-1}},
		} {
			rows := slices.Repeat([]sampledRow{c.row}, 64)
			for i := range rows {
				rows[i].seed = i
			}
			ids, _ := sampleRows(t, b, tensor.Float32, rows...)
			slices.Sort(ids)
			require.Equal(t, c.want, slices.Compact(ids), what)
		}
	})
}

func TestSampleRefusesBadArguments(t *testing.T) {
	g := gorgonia.NewGraph()
	logits, seeds, numbers := unbound(g, "logits", tensor.Float32, 2, 5), unbound(g, "seeds", tensor.Int, 2), unbound(g, "numbers", tensor.Float32, 2)
	for message, err := range map[string]error{
		"logits is nil":                    errorOf(ops.Sample(nil, seeds, ops.Sampling{})),
		"logits is float32 [2]; want":      errorOf(ops.Sample(numbers, seeds, ops.Sampling{})),
		"seeds is nil":                     errorOf(ops.Sample(logits, nil, ops.Sampling{})),
		"TopK has type float32":            errorOf(ops.Sample(logits, seeds, ops.Sampling{TopK: numbers})),
		"TopP has shape [2 5]; want [2]":   errorOf(ops.Sample(logits, seeds, ops.Sampling{TopP: logits})),
		"RepetitionPenalty and History go": errorOf(ops.Sample(logits, seeds, ops.Sampling{RepetitionPenalty: numbers})),
	} {
		require.ErrorContains(t, err, "ops.Sample: "+message)
	}
}

func TestSampleRefusesBadSettings(t *testing.T) {
	onEach(t, []backend{planned, onGPU}, func(t *testing.T, b backend) {
		for message, r := range map[string]sampledRow{
			"in row 1, Temperature is NaN":          {temperature: nan},
			"in row 1, TopK is -1":                  {topK: -1},
			"in row 1, TopP is 1.5":                 {topP: 1.5},
			"in row 1, MinP is -1":                  {minP: -1},
			"in row 1, RepetitionPenalty is +Inf":   {penalty: inf},
			"History's id 2 in row 1 is outside [0": {penalty: 2, history: [4]int{2}},
		} {
			r.logits = []float64{1, 2}
			_, _, err := trySampling(t, b, tensor.Float32, sampledRow{logits: r.logits}, r)
			require.ErrorContains(t, err, "ops.Sample: "+message)
		}
	})
}

// Every back end goes through the ids in order, so a seed gives the id at one share of the mass.
func TestSampleDrawsAtItsSeedsShareOfAWideRow(t *testing.T) {
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for i, r := range []sampledRow{
			{}, {temperature: 1}, {temperature: 2, topK: 50}, {temperature: 2, topK: 3000}, {temperature: 1, topP: 0.9},
			{temperature: 1.5, penalty: 1.3, topK: 300, topP: 0.8, minP: 0.05}, {temperature: 3, topP: 0.3}, {temperature: 1, minP: 0.01},
		} {
			dt := allTypes[i%len(allTypes)]
			r.logits = rounded(dt, normals(seeded(i), []int{50257, 600001}[i/7], 2))
			r.history = [4]int{slices.Index(r.logits, slices.Max(r.logits)), len(r.logits) - 1, -1}
			rows, p := slices.Repeat([]sampledRow{r}, 4), r.probabilities()
			for j := range rows {
				rows[j].seed = 4*i + j
			}
			ids, _ := sampleRows(t, b, dt, rows...)
			for j, id := range ids {
				require.Positive(t, p[id], r.String())
				require.InDelta(t, total(p[:id])+p[id]/2, kernel.Uniform(uint64(rows[j].seed)), p[id]/2+1e-5, r.String())
			}
		}
	})
}
