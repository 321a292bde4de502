package finetune

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/internal/tokenizertest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
	"github.com/fusegrad/fusegrad/ops/half"
)

func TestEveryFamilyLearns(t *testing.T) {
	for _, family := range modeltest.Families {
		c := smallRun(t, family)
		c.Steps = 12
		report, _ := train(t, c)
		assert.Less(t, report.HeldOutAfter, report.HeldOutBefore-0.3, family)
	}
}

// lossOfOneChat is the loss on the answer of chats(1), with inputs that are written out by hand.
func lossOfOneChat(t *testing.T, model *pretrained.Model, opts ...pretrained.ForwardOption) float64 {
	t.Helper()
	ids, err := tokenizertest.Load(t).Encode("<|im_start|>user\n0?<|im_end|>\n<|im_start|>assistant\né")
	require.NoError(t, err)
	targets := append(slices.Repeat([]int{-100}, len(ids)-3), 0xc3, 0xa9, tokenizertest.TurnEnd)
	batch := modeltest.Batch{IDs: [][]int{ids}, Targets: [][]int{targets}}
	return modeltest.Evaluate(t, batch.Loss(t, gorgonia.NewGraph(), model, opts...))[0]
}

func TestWhatIsSavedHasTheLossThatWasReported(t *testing.T) {
	for _, kind := range []string{"adapter", "merged", "full"} {
		c := smallRun(t, "llama")
		c.HeldOutData, c.Merge, c.Full = file(t, "one.jsonl", chats(1)), kind == "merged", kind == "full"
		report, out := train(t, c)
		require.FileExists(t, filepath.Join(out, "loss.png"))
		require.Less(t, report.HeldOutAfter, report.HeldOutBefore-0.3, kind)

		base := modeltest.Load(t, c.Model)
		require.InEpsilon(t, lossOfOneChat(t, base), report.HeldOutBefore, 1e-5, kind)
		if kind == "adapter" {
			adapter, err := base.LoadAdapter(t.Context(), out)
			require.NoError(t, err)
			require.InEpsilon(t, lossOfOneChat(t, base, pretrained.WithAdapter(adapter)), report.HeldOutAfter, 1e-5)
			continue
		}
		require.InEpsilon(t, lossOfOneChat(t, modeltest.Load(t, out)), report.HeldOutAfter, 1e-5, kind)
		tok, err := tokenizer.Load(t.Context(), out)
		require.NoError(t, err)
		require.True(t, tok.HasTemplate())
	}
}

// onCPU is a Device that runs on the CPU.
type onCPU struct{ machine.Handle }

func (onCPU) Name() string { return "a test's device" }

func TestANilDeviceIsAnError(t *testing.T) {
	c := smallRun(t, "llama")
	c.Device = (*onCPU)(nil)
	_, err := Run(t.Context(), c)
	require.ErrorContains(t, err, "the Device is a nil pointer")
}

func TestAStepIsTheSameHoweverItIsComputed(t *testing.T) {
	c := smallRun(t, "qwen3")
	c.StepTokens, c.Batch = 1<<20, 100 // all the data in one batch
	want, _ := train(t, c)
	for name, change := range map[string]func(*Config){
		"a row at a time": func(c *Config) { c.Batch = 1 },
		"uneven batches":  func(c *Config) { c.Batch = 3 },
		"no packing":      func(c *Config) { c.NoPacking = true },
		"less memory":     func(c *Config) { c.MemoryLimit = 3 << 20 },
		"on a Device":     func(c *Config) { c.Device, c.Dtype = onCPU{machine.NewHandle(machine.NewHost())}, tensor.Float32 },
	} {
		other := c
		change(&other)
		got, _ := train(t, other)
		assert.InEpsilonSlice(t, append(want.Losses, want.HeldOutAfter), append(got.Losses, got.HeldOutAfter), 1e-4, name)
	}
}

func TestHalfTypesFollowFloat32(t *testing.T) {
	for _, full := range []bool{false, true} {
		c := smallRun(t, "llama")
		c.Full = full
		want, _ := train(t, c)
		for _, c.Dtype = range []tensor.Dtype{half.BFloat16, half.Float16} {
			got, _ := train(t, c)
			assert.InEpsilonSlice(t, want.Losses, got.Losses, 0.02, "%v, full: %v", c.Dtype, full)
			assert.NotEqual(t, want.Losses, got.Losses)
		}
	}
}

// interrupt runs c until its first step is reported, so that it stops after the second.
func interrupt(t *testing.T, c Config) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	c.Log = onLine(func(line string) {
		if strings.HasPrefix(line, "step 1/") {
			cancel()
		}
	})
	report, err := Run(ctx, c)
	require.NoError(t, err)
	require.Len(t, report.Losses, 2)
	require.False(t, report.Finished())
}

func TestAResumedRunEndsWithTheSameBits(t *testing.T) {
	for name, change := range map[string]func(*Config){
		"dropout": func(c *Config) { c.Dropout, c.StepTokens = 0.2, 240 },
		"full":    func(c *Config) { c.Full = true },
		"float16": func(c *Config) { c.Dtype = half.Float16 },
	} {
		c := smallRun(t, "llama")
		c.Steps = 14 // more than an epoch
		change(&c)
		want, whole := train(t, c)
		interrupt(t, c)
		c.Resume = true
		got, err := Run(t.Context(), c)
		require.NoError(t, err, name)
		require.Equal(t, want, got, name)

		result := func(folder string) []float64 {
			if c.Full {
				return weights(t, modeltest.Load(t, folder).Params())
			}
			adapter, err := modeltest.Load(t, c.Model).LoadAdapter(t.Context(), folder)
			require.NoError(t, err)
			return weights(t, adapter.Params())
		}
		require.Equal(t, result(whole), result(c.Out), name)
	}
}

func TestARunDoesNotMixWithAnother(t *testing.T) {
	c := smallRun(t, "llama")
	interrupt(t, c)
	c.Resume = true
	for want, change := range map[string]func(*Config){
		"holds an earlier run":                func(c *Config) { c.Resume = false },
		"holds a model or an adapter":         func(c *Config) { c.Resume, c.Out = false, c.Model },
		"has no checkpoint":                   func(c *Config) { c.Out = t.TempDir() },
		"LearningRate is 0.5, and was 0.01":   func(c *Config) { c.LearningRate = 0.5 },
		"Dtype is bfloat16, and was float32":  func(c *Config) { c.Dtype = half.BFloat16 },
		"not the model":                       func(c *Config) { c.Model = modeltest.ChatFolder(t, "qwen2") },
		"the data, the template or its varia": func(c *Config) { c.Data = file(t, "more.jsonl", chats(25)) },
	} {
		other := c
		change(&other)
		_, err := Run(t.Context(), other)
		assert.ErrorContains(t, err, want)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	c := smallRun(t, "llama")
	for want, change := range map[string]func(*Config){
		"no Model":               func(c *Config) { c.Model = "" },
		"no Out":                 func(c *Config) { c.Out = "" },
		"Steps is -1":            func(c *Config) { c.Steps = -1 },
		"LearningRate is NaN":    func(c *Config) { c.LearningRate = math.NaN() },
		"HeldOut is 1":           func(c *Config) { c.HeldOut = 1 },
		"takes no Merge":         func(c *Config) { c.Full, c.Merge = true, true },
		"Dtype is int":           func(c *Config) { c.Dtype = tensor.Int },
		"model's context is 256": func(c *Config) { c.Length = 257 },
		"raise the Length":       func(c *Config) { c.Length = 4 },
		"query":                  func(c *Config) { c.Targets = []string{"query"} },
		"missing.jsonl":          func(c *Config) { c.Data = "missing.jsonl" },
		"tokenizer.WithTemplate": func(c *Config) { c.Template = "{% if %}" },
		"not a directory":        func(c *Config) { c.Out = filepath.Join(c.Data, "out") },
		"step 2: ":               func(c *Config) { c.LearningRate, c.Full, c.Out = 1e38, true, t.TempDir() },
	} {
		other := c
		change(&other)
		_, err := Run(t.Context(), other)
		assert.ErrorContains(t, err, want)
	}
}

func TestAModelWithNoTemplate(t *testing.T) {
	c := smallRun(t, "gpt2")
	settings := fmt.Appendf(nil, `{"eos_token": %q}`, "<|endoftext|>")
	require.NoError(t, os.WriteFile(filepath.Join(c.Model, "tokenizer_config.json"), settings, 0o600))
	_, err := Run(t.Context(), c)
	require.ErrorIs(t, err, tokenizer.ErrNoTemplate)
	require.ErrorContains(t, err, "-template FILE")

	given := c
	given.Template, given.Merge = tokenizertest.ChatML, true
	_, out := train(t, given)
	tok, err := tokenizer.Load(t.Context(), out)
	require.NoError(t, err)
	require.True(t, tok.HasTemplate())

	c.Data, c.Length = "", 0 // the sample, as completions
	report, _ := train(t, c)
	require.Less(t, report.HeldOutAfter, report.HeldOutBefore)
}
