package ops_test

import (
	"errors"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/fuse"
)

func smallGPT(width int) *model.GPT {
	return get(model.New(model.Config{Vocabulary: 50, Context: 8, Width: width, Heads: 2, Layers: 1}, tensor.Float32, 1))
}

// lossOf builds a graph in which each token predicts itself.
func lossOf(gpt *model.GPT, ids []int) *node {
	in := leaf(gorgonia.NewGraph(), "ids", labelsOf(ids, len(ids)/gpt.Context, gpt.Context))
	return must(nn.Sequential{gpt.Features(tensor.Float32, nil), nn.LinearCrossEntropyLoss{Output: gpt.Tokens.Tied(), Labels: in}}.Forward(in))
}

// oneWorker keeps a second from taking its scratch memory, which is kept for good, only after the warm-up.
func oneWorker(t *testing.T) {
	before := runtime.GOMAXPROCS(1)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

// held is the bytes in use, on the heap and on any GPU.
func held(t *testing.T, b backend) int {
	var m runtime.MemStats
	for range 3 { // pools and cleanups each take a collection
		runtime.GC()
	}
	runtime.ReadMemStats(&m)
	if b.name == onGPU.name {
		return int(m.HeapAlloc) + openGPU(t).Allocated()
	}
	return int(m.HeapAlloc)
}

func TestMemoryIsFlatOverTenThousandSteps(t *testing.T) {
	heavy(t)
	oneWorker(t)
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		gpt, ids, r := smallGPT(8), make([]int, 16), seeded(1)
		loss := lossOf(gpt, ids)
		weights, solver := gpt.Params.Nodes(loss.Graph()), nn.NewAdamW(0.003)
		get(gorgonia.Grad(loss, weights...))
		var vm gorgonia.VM
		solver.ClipNorm = 1
		if b.name == onGPU.name {
			vm = get(openGPU(t).NewMachine(loss.Graph(), cuda.KeepOnDevice(weights...)))
		} else {
			vm = b.start(t, loss.Graph(), weights)
		}
		warm := 0
		for step := range 10_000 {
			for i := range ids {
				ids[i] = r.IntN(gpt.Vocabulary)
			}
			vm.Reset()
			require.NoError(t, errors.Join(vm.RunAll(), solver.Step(gorgonia.NodesToValueGrads(weights))))
			if step == 1000 {
				warm = held(t, b)
			}
		}
		require.Less(t, held(t, b)-warm, 8*9000, "a word a step has leaked")
		require.Less(t, floats(loss.Value())[0], 0.05)
		require.NoError(t, vm.Close())
	})
}

func TestDroppedGraphsGiveTheirMemoryBack(t *testing.T) {
	heavy(t)
	oneWorker(t)
	onEach(t, []backend{plainTape, lisp, planned, onGPU}, func(t *testing.T, b backend) {
		const graphs, warmUp = 60, 10
		gpt, warm := smallGPT(64), 0 // which outlives the graphs, each of some megabytes
		for i := range graphs {
			if i == warmUp {
				warm = held(t, b)
			}
			loss := lossOf(gpt, make([]int, 256))
			outputs, _, err := fuse.Rewrite(loss)
			require.NoError(t, err)
			if !b.lisp {
				get(gorgonia.Grad(outputs[0], gpt.Params.Nodes(loss.Graph())...))
			}
			vm := b.start(t, loss.Graph(), nil)
			require.NoError(t, errors.Join(vm.RunAll(), vm.Close()))
		}
		require.Less(t, held(t, b)-warm, 256<<10)
		runtime.KeepAlive(gpt)
	})
}

// As in a server: each request has a graph and a machine of its own, over weights that all share.
func TestRequestsRunSideBySideOnOneModel(t *testing.T) {
	onEach(t, []backend{plainTape, planned, onGPU}, func(t *testing.T, b backend) {
		gpt := smallGPT(64)
		answer := func(request int) []float64 {
			loss := lossOf(gpt, mappedInts(512, func(i int) int { return (i*i + request) % gpt.Vocabulary }))
			vm := b.start(t, loss.Graph(), nil)
			defer func() { assert.NoError(t, vm.Close()) }()
			assert.NoError(t, vm.RunAll())
			return floats(loss.Value())
		}
		var group sync.WaitGroup
		answers := make([][3][]float64, 6)
		for request := range answers {
			group.Go(func() {
				for i := range answers[request] {
					answers[request][i] = answer(request)
				}
			})
		}
		group.Wait()
		for request, got := range answers {
			want := answer(request)
			require.Equal(t, [3][]float64{want, want, want}, got)
		}
	})
}
