package pretrained

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"strings"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/internal/hub"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
)

// loader gives a model its parameters, as its family asks for them.
type loader struct {
	checkpoint
	loading
	model       *Model
	interrupted func() error
	tied        string // the name of embeddings that are the output layer too
}

func (m *Model) loadWeights(ctx context.Context, folder string, how loading) (err error) {
	l := &loader{loading: how, model: m, interrupted: ctx.Err}
	defer func() { l.close(err) }()
	if !how.random {
		files, err := hub.WeightFiles(folder)
		if err == nil {
			err = l.open(folder, files...)
		}
		if err != nil {
			return err
		}
	}
	m.weights, m.pieces = map[string]*nn.Param{}, map[*nn.Param][]piece{}
	w := &wiring{settings: m.settings, model: m, pass: new(decoder.Pass), loader: l}
	if w.network(); w.err != nil {
		return w.err
	}
	m.carried, err = l.finish(m.settings.family)
	return err
}

// spelling is the name that the files have for a tensor.
func (l *loader) spelling(name string) string { return l.find(l.model.settings.family.spellings(name)) }

func (l *loader) load(name string, shape []int) (err error) {
	stored := l.spelling(name)
	var weights kernel.Buffer
	switch {
	case l.random:
		weights, err = l.draw(name, shape)
	case name == l.tied:
		weights, err = l.takeTied(stored, shape)
	default:
		weights, err = l.take(stored, value.TypeOf(l.dtype), shape)
	}
	if err != nil {
		return err
	}
	return l.add(name, stored, weights, shape)
}

// takeTied takes embeddings that a file may have under their own name, the output layer's, or both.
func (l *loader) takeTied(name string, shape []int) (kernel.Buffer, error) {
	head := l.spelling(headWeight)
	if !l.has(name) && l.has(head) {
		name = head
	}
	weights, err := l.take(name, value.TypeOf(l.dtype), shape)
	if err != nil || !l.has(head) {
		return weights, err
	}
	other, err := l.take(head, weights.Type, shape)
	if err == nil && !bytes.Equal(kernel.Elements[byte](weights), kernel.Elements[byte](other)) {
		err = fmt.Errorf("tie_word_embeddings is true, but tensors %q and %q differ; set it to false in %s to use both", name, head, configFile)
	}
	return weights, err
}

// loadStack loads a parameter that the files have whole or in pieces.
func (l *loader) loadStack(name string, shape []int, pieces []piece) error {
	if l.has(l.spelling(name)) {
		return l.load(name, shape)
	}
	for i, p := range pieces {
		pieces[i].name = l.spelling(p.name)
	}
	var weights kernel.Buffer
	var err error
	if l.random {
		weights, err = l.draw(name, shape)
	} else {
		weights, err = l.takeJoined(pieces, value.TypeOf(l.dtype))
	}
	if err == nil {
		err = l.add(name, name, weights, shape)
	}
	l.model.pieces[l.model.weights[name]] = pieces
	return err
}

func (l *loader) add(name, stored string, weights kernel.Buffer, shape []int) (err error) {
	m, dtype := l.model, floatDtypes[weights.Type]
	if m.params == nil { // these are the embeddings
		m.dtype, m.params = dtype, nn.NewParams(dtype, l.seed)
	}
	m.weights[name], err = m.params.Add(stored, value.Spec{Dtype: dtype, Shape: shape}.Dense(weights))
	return cmp.Or(err, l.interrupted())
}

// draw gives weights under which activations stay near 1: gains near 1, small biases, and matrices of variance 1/columns.
func (l *loader) draw(name string, shape []int) (kernel.Buffer, error) {
	weights, err := kernel.AllocHost(cmp.Or(value.TypeOf(l.dtype), kernel.Float32), shape...)
	if err != nil {
		return weights, fmt.Errorf("%s: %w", name, err)
	}
	mean, reach := 0.0, math.Sqrt(3/float64(shape[len(shape)-1]))
	if len(shape) == 1 && strings.HasSuffix(name, ".weight") {
		mean = 1
	}
	stream := fnv.New64a()
	_, _ = stream.Write([]byte(name))
	const piece = 1 << 18 // each has a stream of its own, so the weights do not depend on the number of threads
	errs := make([]error, kernel.CeilDiv(weights.Len, piece))
	parallel.For(len(errs), func(p int) {
		random := rand.New(rand.NewPCG(l.seed, stream.Sum64()+uint64(p)))
		errs[p] = fill(weights.Slice(p*piece, min(piece, weights.Len-p*piece)), func() float64 { return mean + reach*(2*random.Float64()-1) })
	})
	return weights, errors.Join(errs...)
}

// fill rounds to a half type by the CPU's vectors, which is several times faster than one by one.
func fill(b kernel.Buffer, next func() float64) error {
	if b.Type == kernel.Float64 {
		for i := range b.Len {
			b.SetFloat(i, next())
		}
		return nil
	}
	return cpu.Backend{}.WithScratch(b.Len*kernel.Float32.Size(), func(scratch kernel.Buffer) error {
		wide := kernel.Elements[float32](scratch)
		for i := range wide {
			wide[i] = float32(next())
		}
		if b.Type == kernel.Float32 {
			copy(kernel.Elements[float32](b), wide)
			return nil
		}
		return cpu.Backend{}.Run("", kernel.Cast{Src: scratch.As(kernel.Float32), Dst: b})
	})
}
