package ops_test

import (
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// Every row is the same, so each must give the bits that the first does.
func TestMoreThanTwoToThe31Elements(t *testing.T) {
	if !*large {
		t.Skip("needs -large")
	}
	const rows, classes = 1<<15 + 8, 1 << 16
	dt := half.BFloat16
	row := randomValue(seeded(1), dt, 2, classes)
	onEach(t, fastest(), func(t *testing.T, b backend) {
		run := func(what string, want []float64, build func(x *node) *node) {
			defer debug.FreeOSMemory()
			spec := value.Spec{Dtype: dt, Shape: tensor.Shape{rows, classes}}
			data := spec.NewHost()
			for i := range rows {
				copy(kernel.Elements[byte](data.Slice(i*classes, classes)), kernel.Elements[byte](packed(row)))
			}
			result := build(leaf(gorgonia.NewGraph(), "x", spec.Wrap(data)))
			vm := b.start(t, result.Graph(), nil)
			require.NoError(t, vm.RunAll())
			got := packed(result.Value())
			requireClose(t, what, dt, floatsIn(got.Slice(0, classes)), want)
			requireSame(t, floatsIn(got.Slice(0, classes)), floatsIn(got.Slice((rows-1)*classes, classes)))
			require.NoError(t, vm.Close())
		}
		run("softmax", statsOf(floats(row)).p, func(x *node) *node { return must(ops.SoftMax(x)) })
		run("masked softmax", statsOf(floats(row)).p, func(x *node) *node {
			return must(ops.ScaledSoftMax(x, 1, ops.WithMask(leaf(x.Graph(), "mask", valueOf(dt, nil, rows, 1)))))
		})
		run("the loss's gradient", defaultLoss(0).reference(floats(row), classes, []float64{1}).dx, func(x *node) *node {
			labels := leaf(x.Graph(), "labels", labelsOf(make([]int, rows), rows))
			loss := must(ops.CrossEntropy(x, labels, ops.WithInPlaceBackward(), ops.WithReduction(ops.ReduceSum)))
			return get(gorgonia.Grad(loss, x))[0]
		})
	})
}
