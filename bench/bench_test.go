package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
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
