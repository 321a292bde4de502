package pretrained_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func lossOf(t *testing.T, model *pretrained.Model, opts ...pretrained.ForwardOption) float64 {
	t.Helper()
	return modeltest.Evaluate(t, batch.Loss(t, gorgonia.NewGraph(), model, opts...))[0]
}

// The losses are those of transformers 5, on the same files and batch.
func TestEachFamilyGivesTheLossOfTransformers(t *testing.T) {
	for family, want := range map[string]float64{
		"gemma3":      6.5422063,
		"gemma3_text": 6.0629234,
		"gpt2":        5.0637889,
		"llama":       5.0917110,
		"mistral":     5.0001969,
		"mixtral":     4.5742707,
		"phi3":        5.1851592,
		"qwen2":       4.7470627,
		"qwen3":       4.5482907,
		"qwen3_moe":   4.5940614,
	} {
		model := modeltest.Load(t, modeltest.Folder(t, family))
		require.InEpsilon(t, want, lossOf(t, model), 2e-6, family)

		g := gorgonia.NewGraph()
		logits := get(model.Logits(modeltest.Input(g, "ids", batch.IDs)))
		loss := get(ops.CrossEntropy(logits, modeltest.Input(g, "targets", batch.Targets)))
		require.NoError(t, gorgonia.NewTapeMachine(g).RunAll())
		require.InEpsilon(t, want, modeltest.Floats(t, loss.Value())[0], 2e-6, "the logits of %s, on the tape machine", family)
	}
}

func TestAPackedRowGivesWhatItsDocumentsDoApart(t *testing.T) {
	onEachFamily(t, func(t *testing.T, folder string) {
		model, sum := modeltest.Load(t, folder), pretrained.WithLossOptions(ops.WithReduction(ops.ReduceSum))
		packed, documents := modeltest.Batch{IDs: [][]int{nil}, Targets: [][]int{nil}}, []int{}
		want, wantGradients := 0.0, map[string][]float64{}
		for id, length := range []int{9, 3, 60} { // together they are longer than GPT-2's table of positions
			b := modeltest.RandomBatch(1, length)
			packed.IDs[0], packed.Targets[0] = append(packed.IDs[0], b.IDs[0]...), append(packed.Targets[0], b.Targets[0]...)
			documents = append(documents, slices.Repeat([]int{id}, length)...)
			loss, gradients := modeltest.Gradients(t, b.Loss(t, gorgonia.NewGraph(), model, sum), model.Params())
			want += loss
			for name, gradient := range gradients {
				for i, before := range wantGradients[name] {
					gradient[i] += before
				}
				wantGradients[name] = gradient
			}
		}
		g := gorgonia.NewGraph()
		loss, gradients := modeltest.Gradients(t, packed.Loss(t, g, model, sum, pretrained.WithDocuments(modeltest.Input(g, "documents", [][]int{documents}))), model.Params())
		require.InEpsilon(t, want, loss, 1e-6)
		for name, gradient := range gradients {
			modeltest.Near(t, wantGradients[name], gradient, 1e-4, name)
		}
	})
}

func TestGradientsAgainstFiniteDifferences(t *testing.T) {
	for _, family := range []string{"gemma3_text", "gpt2", "phi3", "qwen3_moe"} {
		model := modeltest.Load(t, modeltest.Folder(t, family), pretrained.WithDtype(tensor.Float64))
		_, gradients := modeltest.Gradients(t, batch.Loss(t, gorgonia.NewGraph(), model), model.Params())
		loss := batch.Loss(t, gorgonia.NewGraph(), model)
		vm := get(ops.Compile(loss.Graph()))
		for _, p := range model.Params().All() {
			const step = 1e-5
			weights, gradient := p.Value().Data().([]float64), gradients[p.Name()]
			i := slices.Index(gradient, slices.Max(gradient))
			after := func(change float64) float64 {
				weights[i] += change
				require.NoError(t, vm.RunAll())
				return loss.Value().Data().(float64)
			}
			require.InDelta(t, gradient[i], (after(step)-after(-2*step))/(2*step), 1e-7, "%s of %s", p.Name(), family)
			weights[i] += step
		}
	}
}

func TestHalfWeightsAndHalfActivations(t *testing.T) {
	onEachFamily(t, func(t *testing.T, folder string) {
		master, wide := modeltest.Load(t, folder), pretrained.WithComputeDtype(tensor.Float32)
		want := lossOf(t, master)
		mixed, _ := modeltest.Gradients(t, batch.Loss(t, gorgonia.NewGraph(), master, pretrained.WithComputeDtype(half.BFloat16)), master.Params())
		require.NotEqual(t, want, mixed)
		require.InEpsilon(t, want, mixed, 0.01)

		require.NoError(t, modeltest.Load(t, folder, pretrained.WithDtype(half.BFloat16)).Save(folder))
		require.Contains(t, read(folder, "config.json"), `dtype": "bfloat16"`)
		narrow, widened := modeltest.Load(t, folder), modeltest.Load(t, folder, pretrained.WithDtype(tensor.Float32))
		require.Equal(t, half.BFloat16, narrow.Config().Dtype)
		require.InEpsilon(t, lossOf(t, widened), lossOf(t, narrow, wide), 1e-6)
		require.InEpsilon(t, want, lossOf(t, narrow), 0.01)
		require.InEpsilon(t, want, lossOf(t, narrow, pretrained.WithComputeDtype(half.Float16)), 0.01)
		trainedAdapter(t, narrow, pretrained.AdapterConfig{})
	})
}

func TestDropoutAppliesOnlyUnderItsOption(t *testing.T) {
	dropped := func(model *pretrained.Model, seed int, opts ...pretrained.ForwardOption) float64 {
		g := gorgonia.NewGraph()
		with := pretrained.WithDropout(gorgonia.NodeFromAny(g, seed, gorgonia.WithName("seed")))
		return modeltest.Evaluate(t, batch.Loss(t, g, model, append(opts, with)...))[0]
	}
	for _, setting := range []string{"attn_pdrop", "embd_pdrop", "resid_pdrop"} {
		folder := modeltest.Folder(t, "gpt2")
		want := lossOf(t, modeltest.Load(t, folder))
		configure(t, folder, "config.json", `"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0`)
		require.Equal(t, want, dropped(modeltest.Load(t, folder), 1))
		configure(t, folder, "config.json", `"`+setting+`": 0.5`)
		model := modeltest.Load(t, folder)
		require.Equal(t, dropped(model, 1), dropped(model, 1))
		require.NotEqual(t, dropped(model, 1), dropped(model, 2), setting)
	}
	model := modeltest.Load(t, modeltest.Folder(t, "llama"))
	with := pretrained.WithAdapter(trainedAdapter(t, model, pretrained.AdapterConfig{Dropout: 0.5}))
	require.NotEqual(t, lossOf(t, model, with), dropped(model, 1, with))
}

func TestTheBalanceLossIsNearItsWeightTimesTheChosenExperts(t *testing.T) {
	folder := modeltest.Folder(t, "mixtral")
	configure(t, folder, "config.json", `"router_aux_loss_coef": 0.25`)
	editTensors(t, folder, "model.safetensors", func(all tensors) {
		for _, layer := range []string{"0", "1"} { // even probabilities make it exact
			router := all["model.layers."+layer+".block_sparse_moe.gate.weight"].Buffer
			for i := range router.Len {
				router.SetFloat(i, 0)
			}
		}
	})
	model := modeltest.Load(t, folder)
	loss, gradients := modeltest.Gradients(t, batch.Loss(t, gorgonia.NewGraph(), model, pretrained.WithBalanceLoss()), model.Params())
	plain, plainGradients := modeltest.Gradients(t, batch.Loss(t, gorgonia.NewGraph(), model), model.Params())
	require.InDelta(t, 0.25*2, loss-plain, 1e-5)
	const router = "model.layers.0.block_sparse_moe.gate.weight"
	require.Greater(t, modeltest.Distance(plainGradients[router], gradients[router]), 0.01)
}

func TestAllTargetsIgnoredIsNoNaN(t *testing.T) {
	model := modeltest.Load(t, modeltest.Folder(t, "llama"))
	b := modeltest.Batch{IDs: [][]int{{1, 2, 3}}, Targets: [][]int{{-100, -100, -100}}}
	loss, gradients := modeltest.Gradients(t, b.Loss(t, gorgonia.NewGraph(), model), model.Params())
	require.Zero(t, loss)
	for name, gradient := range gradients {
		require.Zero(t, math.Abs(slices.Max(gradient)), name)
	}
}

func TestAPassNamesBadInput(t *testing.T) {
	model, g := modeltest.Load(t, modeltest.Folder(t, "gpt2")), gorgonia.NewGraph()
	ids, long := modeltest.Input(g, "ids", batch.IDs), modeltest.Input(g, "long", [][]int{make([]int, 65)})
	other := get(modeltest.Load(t, modeltest.Folder(t, "llama")).NewAdapter(pretrained.AdapterConfig{}))
	for message, err := range map[string]error{
		"pretrained.Model.Logits: ids is nil":                             errorOf(model.Logits(nil)),
		"pretrained.Model.Logits: the model is nil":                       errorOf((*pretrained.Model)(nil).Logits(ids)),
		"ids is float32 [3]; want integers of shape [batch seq]":          errorOf(model.Logits(gorgonia.NewVector(g, tensor.Float32, gorgonia.WithShape(3)))),
		"pretrained.Model.Loss: targets is int [1 65]; want integers of":  errorOf(model.Loss(ids, long)),
		"ids has rows of 65 tokens, but the model has only 64 positions":  errorOf(model.Logits(long)),
		"the ids of WithDocuments is int [1 65]; want integers of shape":  errorOf(model.Logits(ids, pretrained.WithDocuments(long))),
		"WithComputeDtype is given int":                                   errorOf(model.Logits(ids, pretrained.WithComputeDtype(tensor.Int))),
		"weights of float32 cannot compute in float64":                    errorOf(model.Logits(ids, pretrained.WithComputeDtype(tensor.Float64))),
		"the adapter is for another model: this one has no model.layers.": errorOf(model.Logits(ids, pretrained.WithAdapter(other))),
		"the seed of WithDropout is nil":                                  errorOf(model.Logits(ids, pretrained.WithDropout(nil))),
	} {
		require.ErrorContains(t, err, message)
	}
	g = gorgonia.NewGraph()
	get(model.Logits(modeltest.Input(g, "ids", [][]int{{1, 96}})))
	require.ErrorContains(t, get(ops.Compile(g)).RunAll(), "96")
}

func TestHiddenStatesGiveTheLogits(t *testing.T) {
	ids := modeltest.RandomBatch(2, 7).IDs
	for _, family := range modeltest.Families {
		model := modeltest.Load(t, modeltest.Folder(t, family))
		hidden, output, err := model.Hidden(modeltest.Input(gorgonia.NewGraph(), "ids", ids))
		if family == "gemma3_text" {
			require.ErrorContains(t, err, "final_logit_softcapping is 6")
			continue
		}
		require.NoError(t, err)
		require.Equal(t, modeltest.Logits(t, model, ids), modeltest.Evaluate(t, must(output.Forward(hidden))), family)
	}
}
