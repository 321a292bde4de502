package ops_test

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/half"
)

func TestSameBitsWithAnyNumberOfThreads(t *testing.T) {
	results := func(t *testing.T, b backend, threads int) (all []float64) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(threads))
		keep := func(o outcome) { all = append(append(all, floats(o.outputs[0])...), floats(o.grads[0])...) }
		for _, op := range family {
			for axis, shapes := range [][][]int{{{200, 700}}, {{3, 70001}, {900, 100}}} {
				for _, shape := range shapes {
					c, _ := op.trial(randomValue(seeded(1), tensor.Float32, 2, shape...), axis)
					keep(c.run(t, b))
				}
			}
		}
		for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
			for _, shape := range [][]int{{7, 150, 150}, {3, 300001}} {
				x := randomValue(seeded(1), dt, 2, shape...)
				keep(maskCase{x: x, scale: 3, causal: bottomRight}.trial().run(t, b))
				c, _ := softMaxOp.trial(x, -1)
				keep(c.run(t, b))
			}
		}
		for seed := range 6 {
			keep(randomLoss(seeded(seed), tensor.Float32, [][]int{{3, 70001}, {900, 100}}[seed%2]).trial().run(t, b))
		}
		segments := segmentCase{lengths: []int{3, 400, 0, 9}, indices: []int{1, 1, 0, 0}, weights: 2, in: 300, out: 333}
		got := trial{
			inputs: []gorgonia.Value{randomValue(seeded(1), tensor.Float32, 1, 412, 300), randomValue(seeded(2), tensor.Float32, 1, 2, 300, 333)},
			wrt:    2, upstream: [][]float64{normals(seeded(3), 412*333, 1)}, build: func(in []*node) []*node { return []*node{must(segments.build(in[0], in[1]))} },
		}.run(t, b)
		keep(got)
		keep(outcome{got.grads, got.grads[1:]})
		keep(randomLinearLoss(seeded(1), tensor.Float32, 40, 100, 3000).trial().run(t, b))
		for _, size := range [][3]int{{300, 600, 150}, {40, 300, 333}, {5, 1100, 1300}} {
			params := nn.NewParams(tensor.Float32, 1)
			y, grads := layerRun(t, b, get(nn.NewLinear(params, "l", size[1], size[2])), params,
				randomValue(seeded(1), tensor.Float32, 1, size[0], size[1]), normals(seeded(2), size[0]*size[2], 1))
			for _, part := range append(grads, y) {
				all = append(all, part...)
			}
		}
		return all
	}
	onEach(t, fastest(), func(t *testing.T, b backend) {
		want := results(t, b, 1)
		for _, threads := range []int{2, 7} {
			requireSame(t, want, results(t, b, threads))
		}
	})
}

func TestMachinesRunSideBySide(t *testing.T) {
	onEach(t, []backend{plainTape, onGPU}, func(t *testing.T, b backend) {
		x := randomValue(seeded(1), tensor.Float32, 2, 64, 2000)
		want := floats(softMaxOp.verify(t, b, x, -1).grads[0])
		var group sync.WaitGroup
		for range 4 {
			c, _ := softMaxOp.trial(clone(x), -1)
			group.Go(func() {
				if got, err := c.try(t, b); assert.NoError(t, err) {
					assert.Equal(t, want, floats(got.grads[0]))
				}
			})
		}
		group.Wait()
	})
}
