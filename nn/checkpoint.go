package nn

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
)

// Checkpoint is the state of a training run, as a safetensors file. docs/training.md gives the format.
type Checkpoint struct {
	Params *Params
	Solver *AdamW      // optional; its state, but not its settings
	Scaler *LossScaler // optional
	// Step and Metadata are the caller's own. Load replaces them.
	Step     int
	Metadata map[string]string
}

const formatVersion = 1

// The keys of the metadata, and the names of the tensors, that are not the caller's.
const (
	ownPrefix  = "fusegrad."
	versionKey = ownPrefix + "version"
	stepKey    = ownPrefix + "step"

	solverPrefix = ownPrefix + "adamw."
	solverSteps  = solverPrefix + "steps"
	scalerState  = ownPrefix + "scaler"
)

func momentNames(p *Param) (steps, m, v string) {
	return solverPrefix + p.name + ".step", solverPrefix + p.name + ".exp_avg", solverPrefix + p.name + ".exp_avg_sq"
}

// identity is p as a solver knows it.
func (p *Param) identity() param.Param { return param.Param{Key: param.KeyOf(p.value)} }

func (c *Checkpoint) check() error {
	if c == nil || c.Params == nil {
		return errors.New("the checkpoint has no Params")
	}
	return nil
}

// Save writes the file, with the weights as they now are, on a GPU too. If the
// program is killed meanwhile, path still holds what it held before.
func (c *Checkpoint) Save(path string) error {
	err := c.check()
	if err == nil {
		err = c.save(path)
	}
	if err != nil {
		return fmt.Errorf("nn.Checkpoint: saving %s: %w", path, err)
	}
	return nil
}

func count(n int) tensorfile.Tensor {
	b := kernel.NewHost(kernel.Int64, 1)
	kernel.Elements[int64](b)[0] = int64(n)
	return tensorfile.Tensor{Buffer: b}
}

func (c *Checkpoint) save(path string) error {
	metadata := map[string]string{versionKey: strconv.Itoa(formatVersion), stepKey: strconv.Itoa(c.Step)}
	for key, v := range c.Metadata {
		if strings.HasPrefix(key, ownPrefix) || !utf8.ValidString(key) || !utf8.ValidString(v) {
			return fmt.Errorf("the metadata %q must be UTF-8, and its key must not begin with %q", key, ownPrefix)
		}
		metadata[key] = v
	}
	tensors := map[string]tensorfile.Tensor{}
	for _, p := range c.Params.all {
		weights, err := p.fetch()
		if err == nil && (strings.HasPrefix(p.name, ownPrefix) || !utf8.ValidString(p.name)) {
			err = fmt.Errorf("its name must be UTF-8, and not begin with %q", ownPrefix)
		}
		tensors[p.name] = (tensorfile.Tensor{Buffer: weights, Sizes: p.value.Shape()})
		if err == nil && c.Solver != nil {
			err = c.Solver.saveMoments(tensors, p)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	if c.Solver != nil {
		tensors[solverSteps] = count(c.Solver.steps)
	}
	if s := c.Scaler; s != nil {
		state := kernel.NewHost(kernel.Float64, 3)
		copy(kernel.Elements[float64](state), []float64{s.factor, float64(s.good), float64(s.skipped)})
		tensors[scalerState] = tensorfile.Tensor{Buffer: state, Sizes: []int{3}}
	}
	return tensorfile.Write(path, tensors, metadata)
}

func (o *AdamW) saveMoments(tensors map[string]tensorfile.Tensor, p *Param) error {
	stepsName, mName, vName := momentNames(p)
	state := o.states.Find(p.identity())
	tensors[stepsName] = count(0)
	if state == nil || state.steps == 0 {
		return nil
	}
	m, mErr := state.m.fetch()
	v, vErr := state.v.fetch()
	tensors[stepsName] = count(state.steps)
	tensors[mName], tensors[vName] = tensorfile.Tensor{Buffer: m, Sizes: p.value.Shape()}, tensorfile.Tensor{Buffer: v, Sizes: p.value.Shape()}
	return cmp.Or(mErr, vErr)
}

// Load reads what the checkpoint has fields for, and ignores the rest of the file. With
// Params alone, that may be any safetensors file with their names and shapes; other
// floating-point types are converted, unless a number is too large for its new type.
// If anything is missing or wrong, nothing changes. Otherwise, the gradients of the
// old weights that an [Accumulator] or dual values hold are dropped.
func (c *Checkpoint) Load(path string) error {
	err := c.check()
	if err == nil {
		err = tensorfile.Read(path, c.load)
	}
	if err != nil {
		return fmt.Errorf("nn.Checkpoint: loading %s: %w", path, err)
	}
	return nil
}

// ReadMetadata returns a file's Metadata, such as the sizes of the model to load it into. It reads only the header.
func ReadMetadata(path string) (map[string]string, error) {
	metadata, err := tensorfile.ReadMetadata(path)
	if err == nil {
		_, err = takeStep(metadata)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.ReadMetadata: %s: %w", path, err)
	}
	return metadata, nil
}

// takeStep checks the version, and leaves only the caller's keys in metadata.
func takeStep(metadata map[string]string) (step int, err error) {
	if version, ours := metadata[versionKey]; ours {
		if version != strconv.Itoa(formatVersion) {
			return 0, fmt.Errorf("it has format version %q, and this release reads version %d", version, formatVersion)
		}
		if step, err = strconv.Atoi(metadata[stepKey]); err != nil {
			return 0, fmt.Errorf("its %s is %q; want a number", stepKey, metadata[stepKey])
		}
	}
	maps.DeleteFunc(metadata, func(key, _ string) bool { return strings.HasPrefix(key, ownPrefix) })
	return step, nil
}

// reader takes tensors from a file until one fails.
type reader struct {
	file *tensorfile.File
	err  error
}

func (r *reader) tensor(name string, t kernel.Type, shape ...int) (b kernel.Buffer) {
	if r.err == nil {
		b, r.err = r.file.Tensor(name, t, shape)
	}
	return b
}

func (r *reader) count(name string) int {
	b := r.tensor(name, kernel.Int64)
	if r.err == nil && b.Index(0) < 0 {
		r.err = fmt.Errorf("tensor %q is %d; want 0 or more", name, b.Index(0))
	}
	if r.err != nil {
		return 0
	}
	return int(b.Index(0))
}

func (r *reader) moments(p *Param) moments {
	stepsName, mName, vName := momentNames(p)
	s := moments{steps: r.count(stepsName)}
	if s.steps > 0 {
		s.m = &storage{Buffer: r.tensor(mName, p.spec().Type(), p.value.Shape()...)}
		s.v = &storage{Buffer: r.tensor(vName, p.spec().Type(), p.value.Shape()...)}
	}
	return s
}

func (c *Checkpoint) load(file *tensorfile.File) error {
	step, err := takeStep(file.Metadata)
	r := reader{file, err}
	var weights []kernel.Buffer
	for _, p := range c.Params.all {
		weights = append(weights, r.tensor(p.name, p.spec().Type(), p.value.Shape()...))
	}
	var steps int
	var states []moments
	if c.Solver != nil {
		steps = r.count(solverSteps)
		for _, p := range c.Params.all {
			states = append(states, r.moments(p))
		}
	}
	var scaler []float64
	if c.Scaler != nil {
		scaler = kernel.Elements[float64](r.tensor(scalerState, kernel.Float64, 3))
		if r.err == nil && !(scaler[0] >= leastFactor && scaler[0] <= mostFactor) {
			r.err = fmt.Errorf("tensor %q has a factor of %v", scalerState, scaler[0])
		}
	}
	if r.err != nil {
		return r.err
	}

	for i, p := range c.Params.all {
		err = errors.Join(err, p.set(weights[i]))
	}
	if o := c.Solver; o != nil {
		o.steps = steps
		for i, p := range c.Params.all {
			state := o.states.At(p.identity())
			state.m.release()
			state.v.release()
			*state = states[i]
		}
	}
	if s := c.Scaler; s != nil {
		s.good, s.skipped = int(scaler[1]), int(scaler[2])
		err = errors.Join(err, s.setFactor(scaler[0]))
	}
	c.Step, c.Metadata = step, file.Metadata
	return err
}
