package pretrained

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/hub"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
)

// Adapter is a LoRA adapter in peft's format. Its weights are float32, or float64 if the model's are.
// Make one with [Model.NewAdapter] or [Model.LoadAdapter], and use it through [WithAdapter].
type Adapter struct {
	params  *nn.Params
	layers  map[string]*nn.LoRA
	config  []byte
	carried map[string]tensorfile.Tensor
}

// peftPrefix is what peft puts before a module's name.
const peftPrefix = "base_model.model."

// AdapterConfig describes a new [Adapter].
type AdapterConfig struct {
	// Targets are the endings of the projections' names, such as "q_proj" or "layers.0.mlp.up_proj".
	// Nil stands for all of them. Embeddings, the output layer, routers and experts cannot be adapted.
	Targets []string
	Rank    int     // or 0 for 8
	Alpha   float64 // the update is scaled by Alpha/Rank; 0 stands for Rank
	Dropout float64 // of the adapter's input, under [WithDropout]
	Seed    uint64  // of the first weights
}

// NewAdapter returns an adapter that changes nothing until it is trained.
func (m *Model) NewAdapter(c AdapterConfig) (*Adapter, error) {
	a, err := m.newAdapter(c)
	if err != nil {
		return nil, fmt.Errorf("pretrained.Model.NewAdapter: %w", err)
	}
	return a, nil
}

func (m *Model) newAdapter(c AdapterConfig) (*Adapter, error) {
	if err := m.check(); err != nil {
		return nil, err
	}
	c.Rank = cmp.Or(c.Rank, 8)
	c.Alpha = cmp.Or(c.Alpha, float64(c.Rank))
	targets, err := m.projectionsNamed(c.Targets)
	if err := cmp.Or(err, checkLoRA(c.Rank, c.Alpha, c.Dropout)); err != nil {
		return nil, err
	}
	a := m.emptyAdapter(c.Seed)
	for _, p := range targets {
		layer, err := nn.NewLoRA(a.params, peftPrefix+p.Name, p.layer, c.Rank)
		if err != nil {
			return nil, err
		}
		layer.Scale, layer.Dropout.Rate = c.Alpha/float64(c.Rank), c.Dropout
		a.layers[p.Name] = layer
	}
	a.config, err = newAdapterConfig(m.source, targets, c)
	return a, err
}

func (m *Model) emptyAdapter(seed uint64) *Adapter {
	return &Adapter{params: nn.NewParams(value.Compute(m.dtype), seed), layers: map[string]*nn.LoRA{}}
}

func (m *Model) projectionsNamed(endings []string) ([]projection, error) {
	if len(endings) == 0 {
		return m.projections, nil
	}
	for _, ending := range endings {
		if !slices.ContainsFunc(m.projections, func(p projection) bool { return endsIn(p.Name, ending) }) {
			return nil, fmt.Errorf("target %q is none of the model's projections, which are %s; embeddings, the output layer, routers and experts cannot be adapted",
				ending, strings.Join(m.projectionKinds(), ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(m.projections), func(p projection) bool { return !endsIn(p.Name, endings...) }), nil
}

func (m *Model) projectionKinds() (kinds []string) {
	for _, p := range m.projections {
		if kind := p.Name[strings.LastIndex(p.Name, ".")+1:]; !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}

// LoadAdapter opens an adapter for this model, from a folder or the hub. A setting of peft that would change the maths
// and is not supported, such as DoRA, is an error.
func (m *Model) LoadAdapter(ctx context.Context, source string) (*Adapter, error) {
	folder, err := "", m.check()
	if err == nil {
		folder, err = hub.Folder(ctx, source, hub.Adapter)
	}
	if err != nil {
		return nil, fmt.Errorf("pretrained.Model.LoadAdapter: %w", err)
	}
	a := m.emptyAdapter(0)
	if err := a.load(m, folder); err != nil {
		return nil, fmt.Errorf("pretrained.Model.LoadAdapter: %s: %w", source, err)
	}
	return a, nil
}

func (a *Adapter) load(m *Model, folder string) (err error) {
	if a.config, err = readSmallFile(filepath.Join(folder, adapterConfigFile)); err != nil {
		return err
	}
	settings, err := parseAdapterSettings(a.config)
	if err != nil {
		return fmt.Errorf("%s: %w", adapterConfigFile, err)
	}
	// Nothing is mapped, so that a service can load and drop adapters for ever.
	files := checkpoint{copies: true}
	defer func() { files.close(err) }()
	if err := files.open(folder, adapterWeightsFile); err != nil {
		return err
	}
	for _, p := range m.projections {
		if err := a.loadLayer(&files, settings, m, p); err != nil {
			return err
		}
	}
	a.carried, err = files.finish(m.settings.family)
	if _, isUnused := errors.AsType[unusedTensors](err); isUnused {
		return fmt.Errorf("%w; either it is for another model, or it adapts embeddings, the output layer, routers or experts, which is not supported", err)
	}
	if err == nil && len(a.layers) == 0 {
		return fmt.Errorf("%s targets none of the model's projections, which are %s", adapterConfigFile, strings.Join(m.projectionKinds(), ", "))
	}
	return err
}

func (a *Adapter) loadLayer(files *checkpoint, s *adapterSettings, m *Model, p projection) error {
	const down, up = ".lora_A.weight", ".lora_B.weight"
	var spellings []string
	for _, name := range m.settings.family.spellings(p.Name) {
		spellings = append(spellings, peftPrefix+name+down)
	}
	stored := strings.TrimSuffix(files.find(spellings), down)
	rank, scale, err := s.forModule(strings.TrimPrefix(stored, peftPrefix))
	if err != nil {
		return fmt.Errorf("%s: %w", adapterConfigFile, err)
	}
	if rank == 0 {
		return nil
	}
	matrix := func(name string, shape ...int) (*nn.Linear, error) {
		spec := value.Spec{Dtype: value.Compute(m.dtype), Shape: shape}
		weights, err := files.take(name, spec.Type(), shape)
		if err != nil {
			return nil, err
		}
		param, err := a.params.Add(name, spec.Dense(weights))
		return &nn.Linear{Weight: param}, err
	}
	layer := &nn.LoRA{Base: p.layer, Scale: scale, Dropout: nn.Dropout{Rate: s.Dropout}}
	var errs [2]error
	layer.Down, errs[0] = matrix(stored+down, rank, p.In)
	layer.Up, errs[1] = matrix(stored+up, p.Out, rank)
	a.layers[p.Name] = layer
	return cmp.Or(errs[:]...)
}

func (a *Adapter) check() error {
	if a == nil || a.params == nil {
		return errors.New("the adapter is nil or empty; make one with NewAdapter or LoadAdapter")
	}
	return nil
}

// Params returns the adapter's weights, under their names in peft's file.
func (a *Adapter) Params() *nn.Params {
	if a == nil {
		return nil
	}
	return a.params
}

// Layers returns a layer for each adapted projection, by that one's name in transformers. They are copies that share the weights.
func (a *Adapter) Layers() map[string]*nn.LoRA {
	if a == nil {
		return nil
	}
	layers := map[string]*nn.LoRA{}
	for name, layer := range a.layers {
		layers[name] = new(*layer)
	}
	return layers
}

// Save writes a folder that peft opens, as safely as [Model.Save] does.
func (a *Adapter) Save(folder string) error {
	if err := a.save(folder); err != nil {
		return fmt.Errorf("pretrained.Adapter.Save: %w", err)
	}
	return nil
}

func (a *Adapter) save(folder string) error {
	if err := a.check(); err != nil {
		return err
	}
	weights, err := encodeWeights(a.params, nil, a.carried)
	if err != nil {
		return err
	}
	return tensorfile.WriteFolder(folder, tensorfile.Contents{adapterConfigFile: tensorfile.Bytes(a.config), adapterWeightsFile: weights})
}

// Merge adds an adapter into the model's weights, so that the model alone does what the two did. The sums are rounded to the
// weights' type, and a half type loses most of a small update: for an exact merge, load the model [WithDtype] float32.
func (m *Model) Merge(a *Adapter) error {
	if err := m.merge(a); err != nil {
		return fmt.Errorf("pretrained.Model.Merge: %w", err)
	}
	return nil
}

func (m *Model) merge(a *Adapter) error {
	if err := cmp.Or(m.check(), a.check()); err != nil {
		return err
	}
	layers := a.Layers()
	if err := m.fits(layers); err != nil {
		return err
	}
	if len(a.carried) > 0 {
		return errors.New("the adapter also changes the vision model, which cannot be merged here")
	}
	for _, p := range m.projections {
		if layer, found := layers[p.Name]; found {
			layer.Base = p.layer
			if err := layer.Merge(); err != nil {
				return err
			}
		}
	}
	return nil
}

// fits checks an adapter's layers against the model's projections.
func (m *Model) fits(layers map[string]*nn.LoRA) error {
	for _, name := range slices.Sorted(maps.Keys(layers)) {
		at := slices.IndexFunc(m.projections, func(p projection) bool { return p.Name == name })
		if at < 0 {
			return fmt.Errorf("the adapter is for another model: this one has no %s", name)
		}
		p, in, out := m.projections[at], layers[name].Down.Weight.Value().Shape()[1], layers[name].Up.Weight.Value().Shape()[0]
		if in != p.In || out != p.Out {
			return fmt.Errorf("the adapter is for another model: its %s maps %d to %d, and this one's %d to %d", name, in, out, p.In, p.Out)
		}
	}
	return nil
}
