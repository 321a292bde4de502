package main

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestEveryRecipeRunsOnSmallShapes(t *testing.T) {
	dev, err := openDevice("cpu")
	require.NoError(t, err)
	s := suite{config: config{native: true}, dev: dev, limits: limits{1, 1, 1}}
	for _, w := range append(cpuWorkloads(), gpuWorkloads()...) {
		w.Shape = []int{6, 6, 6, 6, 6, 6}[:len(w.Shape)]
		if w.Op == "split-heads" {
			w.Shape[2] = 64
		}
		if w.Documents != nil {
			w = w.packed()
		}
		if w.Padding != nil {
			w = w.padded()
		}
		if w.Op == "experts" && w.Dtype != "float32" {
			w = w.onCompile() // the tape machine cannot add two half gradients
		}
		if w.Lengths != nil {
			w = w.ragged()
		}
		r, err := s.compare(w)
		require.NoError(t, err, w)
		require.Positive(t, r.fused.seconds, w)
		var table strings.Builder
		s.printHeader(&table)
		s.printRow(&table, w, r)
		require.Equal(t, 3*(strings.Count(table.String(), "---")+1), strings.Count(table.String(), "|"))
	}
}

func TestEveryJobGrows(t *testing.T) {
	dev, err := openDevice("cpu")
	require.NoError(t, err)
	small := slices.Clone(growths)
	for i, from := range []int{1, 100, 10, 40, 1, 100, 1, 80} {
		small[i].from = from
	}
	s := suite{dev: dev, folder: t.TempDir()}
	var table strings.Builder
	require.NoError(t, s.compareScaling(&table, small, regexp.MustCompile("")))
	require.Len(t, regexp.MustCompile(`(?m)^\| (fine-tuning|generating), .*\d× \|`).FindAllString(table.String(), -1), len(growths))
}

func TestARowHasOneRatioAgainstTheFastestPeer(t *testing.T) {
	s := suite{limits: limits{1, 1, 1}}
	var row strings.Builder
	s.printRow(&row, training("dropout", "float32", 1), comparison{
		fused: result{seconds: 0.002}, native: result{seconds: 0.08},
		peers: map[string][]float64{"unable": nil, "eager": {0.004}, "compiled": {0.009, 0.001, 0.001}},
	})
	require.Contains(t, row.String(), "| compiled 1.00 | **0.50×** | eager 4.00; Gorgonia 80.0 |")
}

func TestAMissingBLASIsNamed(t *testing.T) {
	require.Contains(t, missingBLAS([]string{"", "MKL"}), "OpenBLAS")
	require.Empty(t, missingBLAS([]string{"OpenBLAS", "MKL"}))
	require.Empty(t, missingBLAS(nil))
}

func TestNoGPUCaseFitsTheCache(t *testing.T) {
	const cacheOfAnH100 = 50 << 20
	for _, w := range gpuWorkloads() {
		s := w.Shape
		elements := kernel.Product(s)
		switch {
		case w.Op == "attention":
			elements *= 3
		case w.Op == "experts": // three matrices each
			elements = 3 * s[1] * s[2] * s[3]
		case w.hasProducts(): // the weights alone
			elements = s[len(s)-2] * s[len(s)-1]
			if len(s) == 4 {
				elements *= s[0]
			}
		}
		require.Greater(t, elements*int(dtypes[w.Dtype].Size()), cacheOfAnH100, w)
	}
}

// BenchmarkOps is the CPU table's own column, for benchstat and the profiler.
func BenchmarkOps(b *testing.B) {
	dev, err := openDevice("cpu")
	require.NoError(b, err)
	s := suite{dev: dev}
	for _, w := range dev.workloads {
		b.Run(w.String(), func(b *testing.B) {
			c, err := s.prepare(w, recipes[w.Op].fused)
			require.NoError(b, err)
			for b.Loop() {
				require.NoError(b, c.sample(0))
			}
			b.ReportMetric(median(c.samples)*1e9, "ns/op")
		})
	}
}
