package generate

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
	"github.com/fusegrad/fusegrad/ops"
)

const (
	defaultBatch      = 32
	defaultContext    = 8192
	defaultCacheBytes = 512 << 20
	largestBatch      = 4096
)

type settings struct {
	context, batch, cacheSize int // cacheSize is in tokens, and a whole number of pages
	computeType, cacheType    tensor.Dtype
	tokenizer                 *tokenizer.Tokenizer
	device                    *machine.Device
	onGPU                     bool

	vocabulary int
	endTokens  []int
	modules    map[string]decoder.Module // the projections, which the first graph to be built lists
}

// Option changes [New] from its default.
type Option func(*settings) error

func count(what string, to *int, n, most int) error {
	if n < 1 || n > most {
		return fmt.Errorf("%s is %d; want 1 to %d", what, n, most)
	}
	*to = n
	return nil
}

// WithContextLength bounds the tokens of a request, its prompt included.
// The default is the model's own bound, or 8,192 if that is less.
func WithContextLength(tokens int) Option {
	return func(s *settings) error { return count("the context length", &s.context, tokens, math.MaxInt32) }
}

// WithBatchSize bounds the requests that share a step. Others wait, in order. The default is 32.
func WithBatchSize(requests int) Option {
	return func(s *settings) error { return count("the batch size", &s.batch, requests, largestBatch) }
}

// WithCacheSize sets how many tokens the cache holds, for all requests together. It is rounded up to pages of
// [ops.PageSize]. The default is a full batch of full contexts, but at most 512 MiB, and at least one context.
func WithCacheSize(tokens int) Option {
	return func(s *settings) error { return count("the cache size", &s.cacheSize, tokens, math.MaxInt32) }
}

// WithCacheDtype stores keys and values in a half type, which halves the cache's memory and rounds them.
// By default they are kept as they are computed.
func WithCacheDtype(dt tensor.Dtype) Option {
	return func(s *settings) error {
		if !value.TypeOf(dt).IsFloat() {
			return fmt.Errorf("the cache's type is %s; want %s", value.Name(dt), value.FloatNames)
		}
		s.cacheType = dt
		return nil
	}
}

// A Device is a *cuda.Device. It is passed as a value, so that a program that opens no GPU links no kernels for one.
type Device interface{ machine.Holder }

// WithDevice generates on a GPU, which must stay open until the generator is closed.
// There the computing, the cache and the adapters' copies have the type of the model's weights.
func WithDevice(d Device) Option {
	return func(s *settings) error {
		s.device, s.onGPU = machine.DeviceOf(d), true
		if s.device == nil {
			return errors.New("the device is nil or empty; get one from cuda.Open")
		}
		return nil
	}
}

// WithTokenizer gives the model's tokenizer, which [Generator.Text] needs.
func WithTokenizer(t *tokenizer.Tokenizer) Option {
	return func(s *settings) error {
		if t == nil {
			return errors.New("the tokenizer is nil")
		}
		s.tokenizer = t
		return nil
	}
}

func newSettings(model *pretrained.Model, opts []Option) (settings, error) {
	if model == nil || model.Config().Layers == 0 {
		return settings{}, errors.New("the model is nil or empty; get one from pretrained.Load")
	}
	c := model.Config()
	s := settings{
		context: min(c.Context, defaultContext), batch: defaultBatch, computeType: value.Compute(c.Dtype), device: machine.NewHost(),
		vocabulary: c.Vocabulary, endTokens: model.Generation().EndTokens, modules: map[string]decoder.Module{},
	}
	if err := option.Apply(&s, opts); err != nil {
		return s, err
	}
	if s.onGPU {
		s.computeType = c.Dtype
	}
	s.cacheType = cmp.Or(s.cacheType, s.computeType)
	if s.context > c.Context {
		return s, fmt.Errorf("the context length is %d; the model's is at most %d", s.context, c.Context)
	}
	if value.Compute(s.cacheType) != value.Compute(s.computeType) {
		return s, fmt.Errorf("the cache's type is %v, and the model computes in %v; want float64 for both or for neither", s.cacheType, s.computeType)
	}
	whole := pagesFor(s.context) * ops.PageSize
	tokenBytes := 2 * c.Layers * c.KeyHeads * c.HeadSize * int(s.cacheType.Size())
	s.cacheSize = cmp.Or(s.cacheSize, max(min(s.batch*whole, defaultCacheBytes/tokenBytes), whole))
	s.cacheSize = pagesFor(s.cacheSize) * ops.PageSize
	return s, nil
}

func pagesFor(tokens int) int { return kernel.CeilDiv(tokens, ops.PageSize) }
