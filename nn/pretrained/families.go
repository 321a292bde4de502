package pretrained

import (
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/nn"
)

// families are by the model_type of config.json.
var families = map[string]*family{
	"gemma3": &gemma3Wrapper, "gemma3_text": &gemma3, "gpt2": &gpt2, "llama": &llama, "mistral": &mistral, "mixtral": &mixtral,
	"phi3": &phi3, "qwen2": &qwen2, "qwen3": &qwen3, "qwen3_moe": &qwen3MoE,
}

// family is one architecture.
type family struct {
	// root is the name in transformers of the module that holds all but the output layer.
	root string
	// defaults is a JSON object of the settings that a file may leave out.
	defaults string
	// wire builds the layers from ids to the last hidden states. It runs when a model is loaded, which finds the weights, and again for each pass.
	wire func(root scope) nn.Sequential

	// rename moves the settings that the family has its own names for. It may be nil.
	rename func(*settings)
	// aliases has other spellings of a part of a tensor's name.
	aliases [][2]string
	// unused has the endings of buffers that old files hold.
	unused []string
	// otherModels has the modules that a multimodal wrapper holds beside its text model.
	otherModels   []string
	partialRotary bool
}

func (f *family) isWrapper() bool { return f.otherModels != nil }

// spellings lists the names that a file may have for a tensor. The last is that of a model which was saved without its output layer.
func (f *family) spellings(name string) []string {
	all := []string{name}
	for _, alias := range f.aliases {
		all = append(all, strings.Replace(name, alias[0], alias[1], 1))
	}
	return append(all, strings.TrimPrefix(name, f.root+"."))
}

func (f *family) isBuffer(name string) bool {
	return strings.HasSuffix(name, "rotary_emb.inv_freq") || slices.ContainsFunc(f.unused, func(end string) bool { return strings.HasSuffix(name, end) })
}

func (f *family) isOfOtherModel(name string) bool {
	return slices.ContainsFunc(strings.Split(name, "."), func(part string) bool { return slices.Contains(f.otherModels, part) })
}
