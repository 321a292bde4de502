// Package pretrained loads language models and LoRA adapters as Hugging Face's transformers and peft save them,
// and puts them into Gorgonia graphs.
//
// The families are Llama (with SmolLM2), Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Gemma 3, Phi-3 and GPT-2.
// Like a layer, a [Model] belongs to no graph, so one serves training and evaluation.
package pretrained

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/internal/hub"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
)

// Node is a node of a Gorgonia graph.
type Node = gorgonia.Node

// Model is a pretrained language model. Make one with [Load].
type Model struct {
	source     string
	settings   *settings
	generation Generation
	dtype      tensor.Dtype

	params      *nn.Params
	weights     map[string]*nn.Param  // by their names in transformers
	pieces      map[*nn.Param][]piece // of those that files hold in pieces
	projections []projection

	// What Save passes on as it came: small files, and tensors of a vision model.
	companions map[string][]byte
	carried    map[string]tensorfile.Tensor
}

// projection is a linear layer that an adapter can change.
type projection struct {
	decoder.Module
	layer *nn.Linear
}

// Config is the sizes of a model.
type Config struct {
	Family                    string // the model_type of config.json
	Vocabulary, Width, Layers int
	Heads, KeyHeads, HeadSize int
	Context                   int          // the longest text that it was made for, in tokens
	Dtype                     tensor.Dtype // of the weights
}

// Config returns the model's sizes.
func (m *Model) Config() Config {
	if m.check() != nil {
		return Config{}
	}
	s := m.settings
	return Config{s.Family, s.Vocabulary, s.Width, s.Layers, s.Heads, s.keyHeads(), s.headSize(), s.Context, m.dtype}
}

// Params returns the weights, under their names in the checkpoint. Tied embeddings are one parameter.
// A layer's experts are stacked, as experts.gate_up_proj and experts.down_proj: see [nn.GatedMoE].
func (m *Model) Params() *nn.Params {
	if m == nil {
		return nil
	}
	return m.params
}

func (m *Model) check() error {
	if m == nil || m.settings == nil {
		return errors.New("the model is nil or empty; make one with Load")
	}
	return nil
}

// Option changes how [Load] gets the weights.
type Option func(*loading) error

type loading struct {
	dtype  tensor.Dtype
	random bool
	seed   uint64
}

// WithDtype converts the weights. Without it they stay as stored. Full fine-tuning needs float32.
func WithDtype(dt tensor.Dtype) Option {
	return func(l *loading) error {
		l.dtype = dt
		return checkFloat("WithDtype", dt)
	}
}

// WithRandomWeights draws the weights instead of reading them, to time or test a model of some shape.
// The source must be a folder, and needs only config.json. The type is float32 unless [WithDtype] is given.
func WithRandomWeights(seed uint64) Option {
	return func(l *loading) error {
		l.random, l.seed = true, seed
		return nil
	}
}

func checkFloat(what string, dt tensor.Dtype) error {
	if !value.TypeOf(dt).IsFloat() {
		return fmt.Errorf("%s is given %s; want %s", what, value.Name(dt), value.FloatNames)
	}
	return nil
}

// Load opens a model from a folder, or by its name on the hub: owner/model, or owner/model@revision.
//
// The weights are mapped, not read, and training never writes to their files. The mapping lasts until the
// process ends. Meanwhile a file may be deleted or renamed over, but must not be rewritten in place.
func Load(ctx context.Context, source string, opts ...Option) (*Model, error) {
	var how loading
	folder, err := source, option.Apply(&how, opts)
	if err == nil && !how.random {
		folder, err = hub.ModelFolder(ctx, source, checkConfig)
	}
	if err != nil {
		return nil, fmt.Errorf("pretrained.Load: %w", err)
	}
	m := &Model{source: source}
	if err := m.load(ctx, folder, how); err != nil {
		return nil, fmt.Errorf("pretrained.Load: %s: %w", source, err)
	}
	return m, nil
}

func checkConfig(path string) error {
	config, err := readSmallFile(path)
	if err == nil {
		_, err = parseSettings(config)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", configFile, err)
	}
	return nil
}

func (m *Model) load(ctx context.Context, folder string, how loading) (err error) {
	if m.companions, err = readCompanions(folder); err != nil {
		return err
	}
	if m.settings, err = parseSettings(m.companions[configFile]); err != nil {
		return fmt.Errorf("%s: %w", configFile, err)
	}
	if m.generation, err = parseGeneration(m.settings, m.companions); err != nil {
		return fmt.Errorf("%s: %w", generationFile, err)
	}
	return m.loadWeights(ctx, folder, how)
}

// readCompanions reads them at once, so that a save after hours of training does not depend on the source.
func readCompanions(folder string) (map[string][]byte, error) {
	if _, err := os.Stat(filepath.Join(folder, configFile)); err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	for _, name := range hub.Companions(folder) {
		data, err := readSmallFile(filepath.Join(folder, name))
		if err != nil {
			return nil, err
		}
		files[name] = data
	}
	return files, nil
}
