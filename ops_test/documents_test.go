package ops_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// With equal scores, attention gives each token the mean of its document's values, which here tells where that begins and ends.
func TestDocumentsOfEveryLengthInLongRows(t *testing.T) {
	const rows, seq = 3, 2500
	places := mapped(make([]float64, rows*seq), func(i int, _ float64) float64 { return float64(i % seq) })
	onEach(t, []backend{planned, onGPU}, func(t *testing.T, b backend) {
		g := gorgonia.NewGraph()
		documents := unbound(g, "ids", tensor.Int, rows, seq)
		x, v := leaf(g, "x", valueOf(tensor.Float64, nil, rows, 1, seq, 1)), leaf(g, "v", valueOf(tensor.Float64, places, rows, 1, seq, 1))
		means, positions := must(ops.Attention(x, x, v, ops.WithDocuments(documents))), must(ops.DocumentPositions(documents))
		vm := b.start(t, g, nil)
		defer func() { require.NoError(t, vm.Close()) }()
		run := func(ids []int) error {
			vm.Reset()
			require.NoError(t, gorgonia.Let(documents, labelsOf(ids, rows, seq)))
			return vm.RunAll()
		}
		for _, length := range []int{1, 3, 200, 1500} {
			ids := packedIDs(seeded(length), rows*seq, length)
			require.NoError(t, run(ids))
			wantMeans, wantPositions := make([]float64, len(ids)), make([]int32, len(ids))
			for start, end := 0, 1; start < len(ids); start, end = end, end+1 {
				for end%seq != 0 && ids[end] == ids[start] {
					end++
				}
				for i := start; i < end; i++ {
					wantMeans[i], wantPositions[i] = (places[start]+places[end-1])/2, int32(i-start)
				}
			}
			require.InDeltaSlice(t, wantMeans, floats(means.Value()), 1e-9, length)
			require.Equal(t, wantPositions, positions.Value().Data(), length)
		}

		ids := packedIDs(seeded(1), rows*seq, 2)
		ids[seq+2100], ids[seq+2300], ids[2*seq+50] = ids[seq+7], ids[seq+3], ids[2*seq]
		require.ErrorContains(t, run(ids), fmt.Sprintf("id %d comes back at position 2100 of row 1", ids[seq+7]))
	})
}
