package ops_test

import (
	"testing"

	"github.com/fusegrad/fusegrad/nn"
)

// A GPU cuts the rows into parts of 256 columns, and reads 256 ids at a time.
func TestEmbeddingGradientOfWideRows(t *testing.T) {
	const count, choices = 518, 40
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for i, width := range []int{256, 257, 545, 768} {
			dt, r := allTypes[i], seeded(i)
			params := nn.NewParams(dt, 1)
			layer := get(nn.NewEmbedding(params, "e", choices, width))
			ids, dy, want := make([]int, count), dyadic(2, count*width), make([]float64, choices*width)
			for row := range ids {
				ids[row] = r.IntN(choices)
				for j := range width {
					want[ids[row]*width+j] += dy[row*width+j]
				}
			}
			_, grads := layerRun(t, b, layer, params, labelsOf(ids, 2, count/2), dy)
			requireSame(t, rounded(dt, want), grads[0])
		}
	})
}
