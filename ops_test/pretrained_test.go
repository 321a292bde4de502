package ops_test

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/finetune"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops/half"
)

// tuningCase is a model's loss on packed rows, with its gradients for an adapter or else for every weight.
type tuningCase struct {
	folder           string
	stored, computed tensor.Dtype
	rank             int
	rows, length     int
}

func (c tuningCase) results(t *testing.T, b backend) map[string][]float64 {
	t.Helper()
	g, model := gorgonia.NewGraph(), modeltest.Load(t, c.folder, pretrained.WithDtype(c.stored))
	var documents [][]int
	for row := range c.rows {
		documents = append(documents, mappedInts(c.length, func(i int) int { return i / (c.length/2 + row) }))
	}
	trained := model.Params()
	opts := []pretrained.ForwardOption{pretrained.WithComputeDtype(c.computed), pretrained.WithDocuments(modeltest.Input(g, "documents", documents))}
	if c.rank > 0 {
		adapter := get(model.NewAdapter(pretrained.AdapterConfig{Rank: c.rank, Alpha: 1.5 * float64(c.rank)}))
		trained, opts = adapter.Params(), append(opts, pretrained.WithAdapter(adapter))
		for i, p := range trained.All() { // half of them start at 0, which would leave the rest without a gradient
			copy(p.Value().Data().([]float32), randomValue(seeded(i), tensor.Float32, 0.05, p.Value().Shape()...).Data().([]float32))
		}
	}
	loss := modeltest.RandomBatch(c.rows, c.length).Loss(t, g, model, opts...)
	weights := trained.Nodes(g)
	grads := get(gorgonia.Grad(loss, weights...))
	vm := b.start(t, g, weights)
	defer func() { require.NoError(t, vm.Close()) }()
	for range 3 { // the last is replayed
		require.NoError(t, vm.RunAll())
	}
	results := map[string][]float64{"the loss": floats(loss.Value())}
	for i, weight := range weights {
		results[weight.Name()] = floats(grads[i].Value())
	}
	return results
}

// errors gives each result's distance from that of the CPU in float32, as a share of its largest magnitude.
func (c tuningCase) errors(t *testing.T, b backend) map[string]float64 {
	t.Helper()
	got, shares := c.results(t, b), map[string]float64{}
	c.computed = tensor.Float32
	for name, want := range c.results(t, planned) {
		if !strings.HasSuffix(name, "k_proj.bias") { // whose gradient is mostly rounding
			shares[name] = modeltest.Distance(want, got[name])
		}
	}
	return shares
}

func (c tuningCase) compare(t *testing.T, b backend, most float64) {
	t.Helper()
	for name, share := range c.errors(t, b) {
		require.True(t, share <= most, "%s, of rank %d in %v, is off by %g of the largest", name, c.rank, c.stored, share)
	}
}

func TestEveryFamilyOnTheGPU(t *testing.T) {
	openGPU(t)
	for _, family := range modeltest.Families {
		t.Run(family, func(t *testing.T) {
			c := tuningCase{folder: modeltest.Folder(t, family), stored: tensor.Float32, computed: tensor.Float32, rows: 3, length: 21}
			c.compare(t, onGPU, 1e-4)
			c.rank, c.stored = 4, half.BFloat16
			c.compare(t, onGPU, 1e-4)
			if !strings.Contains(family, "moe") && family != "mixtral" { // rounding may change a token's experts
				c.computed = half.BFloat16
				got, onCPU := c.errors(t, onGPU), c.errors(t, planned)
				worst := func(shares map[string]float64) float64 { return slices.Max(slices.Collect(maps.Values(shares))) }
				require.True(t, worst(got) <= 2*worst(onCPU), "the GPU's errors, and the CPU's:\n%v\n%v", got, onCPU)
			}
		})
	}
}

// fusibleModel is wide enough for every call of a kernel.Fuser.
const fusibleModel = `{"model_type": "qwen2", "vocab_size": 96, "hidden_size": 128, "intermediate_size": 264, "num_hidden_layers": 2,
	"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": true}`

// With so many rows, the projections are joined too.
func TestAModelOfFusedCalls(t *testing.T) {
	folder := modeltest.FolderOf(t, fusibleModel)
	onEach(t, []backend{fusing, onGPU}, func(t *testing.T, b backend) {
		c := tuningCase{folder: folder, stored: tensor.Float32, computed: half.Float16, rows: 6, length: 130}
		c.compare(t, b, 0.01)
		c.stored, c.rank = half.Float16, 8
		c.compare(t, b, 0.01)
	})
}

func TestFusedCallsKeepTheirBitsUnderAMemoryLimit(t *testing.T) {
	c := tuningCase{folder: modeltest.FolderOf(t, fusibleModel), stored: half.BFloat16, computed: half.BFloat16, rank: 16, rows: 2, length: 130}
	onEachDevice(t, func(t *testing.T, d *machine.Device) {
		if s, isSimulated := d.Device.(*simulator); isSimulated {
			d = machine.NewDevice(fusingSimulator{s})
		}
		var config machine.Config
		var programs []string
		b := backend{start: func(t *testing.T, g *gorgonia.ExprGraph, _ gorgonia.Nodes) gorgonia.VM {
			vm := newMachine(t, d, g, config)
			config.MemoryLimit, programs = new(vm.IntermediateBytes()*2/3), append(programs, vm.String())
			return vm
		}}
		want := c.results(t, b)
		require.Equal(t, want, c.results(t, b))
		require.Contains(t, programs[0], " into place(")
		require.Greater(t, strings.Count(programs[1], "\n"), strings.Count(programs[0], "\n"))
	})
}

func smallFinetuning(t *testing.T) finetune.Config {
	t.Helper()
	var chats strings.Builder
	for i := range 24 {
		fmt.Fprintf(&chats, `{"messages": [{"role": "user", "content": "%d?"}, {"role": "assistant", "content": "é%s"}]}`+"\n", i, strings.Repeat("ab", i%5))
	}
	data := filepath.Join(t.TempDir(), "chats.jsonl")
	require.NoError(t, os.WriteFile(data, []byte(chats.String()), 0o600))
	return finetune.Config{Model: modeltest.ChatFolder(t, "llama"), Data: data, Recipe: finetune.Recipe{Length: 80, Batch: 2, LearningRate: 0.01, HeldOut: 0.2}, Steps: 8}
}

func finetuned(ctx context.Context, t *testing.T, c finetune.Config) (finetune.Report, string) {
	t.Helper()
	if !c.Resume {
		c.Out = t.TempDir()
	}
	report, err := finetune.Run(ctx, c)
	require.NoError(t, err)
	return report, c.Out
}

func TestFinetuningOnTheGPUFollowsTheCPU(t *testing.T) {
	gpu, c := openGPU(t), smallFinetuning(t)
	for _, c.Full = range []bool{false, true} {
		c.StepTokens = map[bool]int{false: 0, true: 400}[c.Full]
		want, _ := finetuned(t.Context(), t, c)
		for dt, share := range map[tensor.Dtype]float64{tensor.Float32: 1e-3, half.BFloat16: 0.02, half.Float16: 0.02} {
			onGPU := c
			onGPU.Device, onGPU.Dtype = gpu, dt
			got, _ := finetuned(t.Context(), t, onGPU)
			require.InEpsilonSlice(t, append(want.Losses, want.HeldOutAfter), append(got.Losses, got.HeldOutAfter), share, "%v, full: %v", dt, c.Full)
		}
	}
}

// cancelAtFirstStep is a log that stops a run.
type cancelAtFirstStep context.CancelFunc

func (cancel cancelAtFirstStep) Write(line []byte) (int, error) {
	if strings.HasPrefix(string(line), "step 1/") {
		cancel()
	}
	return len(line), nil
}

func TestFinetuningOnTheGPUResumesWithTheSameBits(t *testing.T) {
	gpu := openGPU(t)
	for name, change := range map[string]func(*finetune.Config){
		"dropout": func(c *finetune.Config) { c.Dropout, c.StepTokens = 0.2, 400 },
		"full":    func(c *finetune.Config) { c.Full = true },
		"merged":  func(c *finetune.Config) { c.Merge, c.MemoryLimit = true, 400<<10 },
	} {
		c := smallFinetuning(t)
		c.Device = gpu
		change(&c)
		want, whole := finetuned(t.Context(), t, c)
		require.Less(t, want.HeldOutAfter, want.HeldOutBefore-0.2, name)

		ctx, cancel := context.WithCancel(t.Context())
		c.Log = cancelAtFirstStep(cancel)
		stopped, out := finetuned(ctx, t, c)
		require.False(t, stopped.Finished(), name)
		c.Log, c.Resume, c.Out = nil, true, out
		got, _ := finetuned(t.Context(), t, c)
		require.Equal(t, want, got, name)

		file := map[bool]string{false: "model.safetensors", true: "adapter_model.safetensors"}[name == "dropout"]
		require.Equal(t, get(os.ReadFile(filepath.Join(whole, file))), get(os.ReadFile(filepath.Join(out, file))), name)
	}
}
