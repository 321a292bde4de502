package ops_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	gpu "github.com/fusegrad/fusegrad/internal/cuda"
	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// gpuToPretendWith is the device of onGPUUnpooled.
func gpuToPretendWith(t *testing.T) *gpu.Device {
	t.Helper()
	d, err := internalGPU()
	skipWithoutGPU(t, err)
	return d
}

// checkHalfAttention runs heads of some sizes without a mask and with one, which takes other kernels.
func checkHalfAttention(t *testing.T, dims ...int) {
	for _, dt := range halfTypes {
		for seed, dim := range dims {
			c := attentionCase{dt: dt, batch: 2, heads: 4, keyHeads: 2, queries: 130, keys: 200, dim: dim, causal: "bottom right"}
			c.drawn(seed).check(t, onGPUUnpooled)
			c.addShape = []int{1, 1, c.queries, c.keys}
			c.drawn(seed).check(t, onGPUUnpooled)
		}
	}
}

func TestKernelsFallBackWithoutTMA(t *testing.T) {
	defer gpuToPretendWith(t).PretendNoTMA()()
	checkHalfAttention(t, 20, 64, 128, 256)
	for i, dt := range halfTypes {
		segmentCase{dt: dt, lengths: []int{200, 0, 1100}, weights: 3, in: 128, out: 264, columnMajor: i == 1}.verify(t, []backend{onGPUUnpooled})
	}
}

func TestAttentionInLittleSharedMemory(t *testing.T) {
	d := gpuToPretendWith(t)
	defer d.Pretend(8)()
	for _, kib := range []int{99, 64} {
		t.Run(fmt.Sprint(kib, " KiB"), func(t *testing.T) {
			defer d.PretendShared(kib << 10)()
			checkHalfAttention(t, 64, 128, 256)
		})
	}
}

func TestRanksOnRealGPUsAgreeOrEnd(t *testing.T) {
	if !mpi.Launched() {
		openGPU(t)
		for scenario, message := range map[string]string{
			"in step":    "",
			"another op": `rank 1 reached the all-reduce of dist.AllReduce \(call 3\) on a`,
			"the CPU":    `rank 1 reached the all-reduce of dist.AllReduce \(call 2\) on the CPU`,
		} {
			output, err := mpitest.Launch(t, 2, 2*time.Minute, []string{scenarioVariable + "=" + scenario, "FUSEGRAD_GPU_LINK="}, "-test.v")
			require.Equal(t, message != "", err != nil, "%s:\n%s", scenario, output)
			require.Regexp(t, message, output, scenario)
		}
		return
	}
	require.NoError(t, dist.Run(func(w *dist.World) error {
		d, m := get(cuda.Open(w.LocalRank())), get(w.Mesh(dist.Axis{Name: "a", Size: 2}))
		x := zeros(2)
		x.Value().Data().([]float32)[1] = float32(1 + w.Rank())
		y, other := must(m.AllReduce(x)), must(m.AllReduce(zeros(2)))
		odd := func(scenario string) bool { return w.Rank() == 1 && os.Getenv(scenarioVariable) == scenario }
		if odd("another op") {
			y = other
		}
		var vm gorgonia.VM = gorgonia.NewTapeMachine(y.Graph())
		if !odd("the CPU") {
			vm = get(d.NewMachine(y.Graph()))
		}
		require.NoError(t, vm.RunAll())
		require.Equal(t, []float64{0, 3}, floats(y.Value()))
		return d.Close()
	}))
}

// No other short test has sizes that choose these kernels.
func TestNormsAndSumsOfUnusualWidths(t *testing.T) {
	onEach(t, []backend{onGPUUnpooled}, func(t *testing.T, b backend) {
		r := seeded(1)
		for _, width := range []int{384, 131} { // three vectors for each thread of a warp; no whole vectors
			inputs := []gorgonia.Value{randomValue(r, tensor.Float32, 1, 300, width), randomValue(r, tensor.Float32, 1, width)}
			build := func(in []*node) *node { return must(gorgonia.Sum(must(ops.RMSNorm(in[0], in[1], 1e-5)), 0)) }
			want, _ := evaluated(t, planned, inputs, build)
			got, _ := evaluated(t, b, inputs, build)
			requireNear(t, fmt.Sprint("a width of ", width), tensor.Float32, got, want, 0)
		}
	})
}
