package generate

import (
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// Request asks for the continuation of a prompt. The sampling settings are those of
// [github.com/fusegrad/fusegrad/ops.Sampling], and apply in its order.
type Request struct {
	Prompt    []int
	MaxTokens int // 0 is as many as the context holds
	// Adapter is one for this model, or nil. Its weights may change between requests, but not during one.
	Adapter     *pretrained.Adapter
	Temperature float64 // 0 takes the likeliest token
	TopK        int     // 0 is off
	TopP, MinP  float64 // 0 is off
	Seed        uint64

	// RepetitionPenalty makes the tokens of the prompt, and those drawn so far, less likely. 0 and 1 are off.
	RepetitionPenalty float64
	// StopTokens end the request as the model's own end tokens do.
	StopTokens []int
	// IgnoreEnd goes on past the model's own end tokens.
	IgnoreEnd bool
	// Stop ends the text before the first of these strings. It is for [Generator.Text] only.
	Stop []string
}

// Defaults returns a request with the sampling settings of a model's generation_config.json, and no prompt.
func Defaults(model *pretrained.Model) Request {
	if model == nil {
		return Request{}
	}
	g := model.Generation()
	return Request{Temperature: g.Temperature, TopK: g.TopK, TopP: g.TopP, MinP: g.MinP, RepetitionPenalty: g.RepetitionPenalty}
}

// detached shares no slice with the caller, who may reuse them before the loop starts.
func (r Request) detached() Request {
	r.Prompt, r.StopTokens, r.Stop = slices.Clone(r.Prompt), slices.Clone(r.StopTokens), slices.Clone(r.Stop)
	return r
}

func (r *Request) sampling() kernel.SampleSettings {
	return kernel.SampleSettings{Penalty: r.RepetitionPenalty, Temperature: r.Temperature, TopK: int64(r.TopK), TopP: r.TopP, MinP: r.MinP}
}

func (s *settings) check(r *Request) error {
	switch {
	case len(r.Prompt) == 0:
		return errors.New("the prompt is empty; want at least one token")
	case r.MaxTokens < 0:
		return fmt.Errorf("MaxTokens is %d; want 0 or more", r.MaxTokens)
	case max(r.MaxTokens, 1) > s.context-len(r.Prompt):
		return fmt.Errorf("a prompt of %d tokens and %d more do not fit the context of %d", len(r.Prompt), max(r.MaxTokens, 1), s.context)
	case max(r.MaxTokens, 1) > s.cacheSize-len(r.Prompt):
		return fmt.Errorf("a prompt of %d tokens and %d more do not fit the whole cache of %d", len(r.Prompt), max(r.MaxTokens, 1), s.cacheSize)
	}
	if i := slices.IndexFunc(r.Stop, func(stop string) bool { return stop == "" || !utf8.ValidString(stop) }); i >= 0 {
		return fmt.Errorf("its Stop[%d] is %q; want one or more whole characters", i, r.Stop[i])
	}
	return errors.Join(s.checkIDs("Prompt", r.Prompt), s.checkIDs("StopTokens", r.StopTokens), r.sampling().Check())
}

func (s *settings) checkIDs(field string, ids []int) error {
	if i := slices.IndexFunc(ids, func(id int) bool { return id < 0 || id >= s.vocabulary }); i >= 0 {
		return fmt.Errorf("%s[%d] is %d, outside the vocabulary, [0, %d)", field, i, ids[i], s.vocabulary)
	}
	return nil
}
