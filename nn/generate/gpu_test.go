package generate

import (
	"flag"
	"fmt"
	"log/slog"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	gpu "github.com/fusegrad/fusegrad/internal/cuda"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/half"
)

var gpuOnly = flag.Bool("gpu", false, "leave out the run on the CPU, and log the kernels that are loaded")

// newGenerator runs on these, or on the CPU while they are nil.
var (
	testGPU    *gpu.Device
	testDevice Device
)

// TestMain runs every test on the CPU, and again on a GPU if there is one.
func TestMain(m *testing.M) {
	flag.Parse()
	status := 0
	if *gpuOnly {
		slog.SetLogLoggerLevel(slog.LevelDebug)
	} else {
		status = m.Run()
	}
	if cuda.Count() > 0 {
		testGPU = must(gpu.Open(0))
		testDevice = machine.NewHandle(machine.NewDevice(testGPU))
		status = max(status, m.Run())
	}
	os.Exit(status)
}

func needGPU(t *testing.T) {
	t.Helper()
	if testGPU == nil {
		t.Skip("skipping a GPU test")
	}
}

func TestAGPUDrawsTheTokensOfTheCPU(t *testing.T) {
	needGPU(t)
	for _, family := range modeltest.Families {
		t.Run(family, func(t *testing.T) {
			model := tinyModel(t, family)
			onCPU, onGPU := must(New(model)), newGenerator(t, model)
			for i, a := range []*pretrained.Adapter{nil, trainedAdapter(model, 3)} {
				r := Request{Prompt: randomIDs(seeded(i), 60), MaxTokens: 20, Adapter: a, Temperature: float64(i), TopK: 20, TopP: 0.9, IgnoreEnd: true}
				require.Equal(t, must(collect(t, onCPU, r)), must(collect(t, onGPU, r)))
			}
		})
	}
}

// The first two have several tiles of columns, splits of the depth and spans of the cache. The next has no row of
// whole vectors, and the last has so many columns that its gate needs no kernel of its own.
var ownModels = []struct{ name, config string }{
	{"larger llama", `{"model_type": "llama", "vocab_size": 300, "max_position_embeddings": 800, "hidden_size": 576, "intermediate_size": 2120,
		"num_hidden_layers": 2, "num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": true}`},
	{"larger gpt2", `{"model_type": "gpt2", "vocab_size": 301, "n_positions": 800, "n_embd": 320, "n_layer": 1, "n_head": 4}`},
	{"odd llama", `{"model_type": "llama", "vocab_size": 97, "max_position_embeddings": 400, "hidden_size": 54, "intermediate_size": 61,
		"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1}`},
	{"wide llama", `{"model_type": "llama", "vocab_size": 96, "max_position_embeddings": 400, "hidden_size": 1024, "intermediate_size": 4360,
		"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 1}`},
}

// onEachHalfModel also runs the kernels of older cards.
func onEachHalfModel(t *testing.T, test func(t *testing.T, model *pretrained.Model)) {
	t.Helper()
	needGPU(t)
	run := func(name, config string, dt tensor.Dtype) {
		t.Run(fmt.Sprint(name, " ", dt), func(t *testing.T) { test(t, modelOf(t, config, pretrained.WithDtype(dt))) })
	}
	types := []tensor.Dtype{half.BFloat16, half.Float16}
	for i, family := range modeltest.Families {
		run(family, modeltest.WithContext(family, testContext), types[i%2])
	}
	for i, m := range ownModels {
		run(m.name, m.config, types[i%2])
	}
	for _, major := range []int{8, 7} {
		defer testGPU.Pretend(major)()
		for _, m := range ownModels[:2] {
			run(fmt.Sprint(m.name, " on sm", major, "0"), m.config, half.Float16)
		}
	}
}

func TestHalfTypesOnAGPUFollowAWholePass(t *testing.T) {
	onEachHalfModel(t, func(t *testing.T, model *pretrained.Model) {
		allowed := map[tensor.Dtype]float64{half.BFloat16: 0.04, half.Float16: 0.005}[model.Config().Dtype]
		for _, a := range []*pretrained.Adapter{nil, trainedAdapter(model, 19)} {
			r := Request{Prompt: randomIDs(seeded(1), model.Config().Context*3/4), MaxTokens: 4, Adapter: a, Temperature: 1, IgnoreEnd: true}
			done, got := logitsDuring(t, newGenerator(t, model), r)
			want := slices.Concat(wholePass(model, a, done[0].tokens)[len(r.Prompt)-1:][:r.MaxTokens]...)
			var off, size float64
			for i, logit := range slices.Concat(got...) {
				off, size = math.Hypot(off, float64(logit-want[i])), math.Hypot(size, float64(want[i]))
			}
			require.Less(t, off/size, allowed, "with an adapter: %v", a != nil)
		}
	})
}

func TestHalfTypesOnAGPUHaveTheSameBitsInAnyBatch(t *testing.T) {
	onEachHalfModel(t, func(t *testing.T, model *pretrained.Model) { requireSameInAnyBatch(t, model, 2, 9, 33, 64) })
}

func TestAPromptHasTheSameBitsHoweverItIsCut(t *testing.T) {
	onEachHalfModel(t, func(t *testing.T, model *pretrained.Model) {
		own := Request{Prompt: randomIDs(seeded(1), model.Config().Context*3/4), MaxTokens: 2, Adapter: trainedAdapter(model, 3), IgnoreEnd: true}
		_, want := logitsDuring(t, newGenerator(t, model), own)
		other := Request{Prompt: []int{1}, MaxTokens: 30, IgnoreEnd: true}
		_, got := logitsDuring(t, newGenerator(t, model), other, own)
		require.Subset(t, got, want)

		g := newGenerator(t, model)
		start := own
		start.Prompt, start.MaxTokens = own.Prompt[:len(own.Prompt)-1], 1
		together(t, g, start)
		_, got = logitsDuring(t, g, own)
		require.Equal(t, want, got, "with its last token read alone")
	})
}

func TestCloseFreesTheGPU(t *testing.T) {
	needGPU(t)
	model := tinyModel(t, "llama")
	after := func() int {
		g := newGenerator(t, model)
		for rank := range 3 {
			together(t, g, Request{Prompt: []int{1, 3}, MaxTokens: 3, Adapter: trainedAdapter(model, 1+5*rank)})
		}
		require.NoError(t, g.Close())
		return testGPU.Allocated()
	}
	require.Equal(t, after(), after()) // the first leaves the device's own workspace

	device := must(cuda.Open(0))
	g := must(New(model, WithDevice(device)))
	require.Len(t, must(collect(t, g, sampled(1, 3, 2))), 2)
	require.NoError(t, device.Close())
	_, err := collect(t, g, Request{Prompt: []int{1}})
	require.ErrorContains(t, err, "the device is closed")
	require.NoError(t, g.Close())
}

func TestANilDeviceIsRefused(t *testing.T) {
	for _, none := range []Device{nil, (*cuda.Device)(nil), new(cuda.Device)} {
		_, err := New(tinyModel(t, "llama"), WithDevice(none))
		require.ErrorContains(t, err, "generate.New: the device is nil or empty")
	}
}
