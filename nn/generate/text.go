package generate

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
)

// Reason says why a request ended.
type Reason string

// The reasons.
const (
	EndToken   Reason = "end token"   // the model's own, or one of StopTokens
	StopString Reason = "stop string" // one of Stop
	Length     Reason = "length"      // MaxTokens, or the end of the context
)

// Piece is a part of a stream of text. There is one for each token, and then a last one with the Reason.
type Piece struct {
	// Text is whole characters, and may be empty: what might yet become a character, or a stop string, comes in a later piece.
	Text string
	// Token is the id that was drawn, or −1 in the last piece.
	Token int
	// LogProb is the logarithm of the probability that the model gave Token, before any sampling setting.
	LogProb float64
	// Reused is how many of the prompt's tokens were found in the cache. It is the same in every piece.
	Reused int
	// Reason is empty but in the last piece.
	Reason Reason
}

// Text is [Generator.Tokens] with the tokens' text, which leaves out a stop string and all after it.
// It needs [WithTokenizer].
func (g *Generator) Text(ctx context.Context, r Request) iter.Seq2[Piece, error] {
	r = r.detached()
	return func(yield func(Piece, error) bool) {
		last, err := g.text(ctx, r, func(p Piece) bool { return yield(p, nil) })
		if err != nil {
			yield(Piece{Token: -1}, fmt.Errorf("generate.Text: %w", err))
		} else if last.Reason != "" {
			yield(last, nil)
		}
	}
}

// text yields the tokens' pieces, and returns the last one, unless the reader leaves before that.
func (g *Generator) text(ctx context.Context, r Request, yield func(Piece) bool) (last Piece, err error) {
	if g == nil || g.tokenizer == nil {
		return last, errors.New("the generator has no tokenizer; give New one with WithTokenizer")
	}
	decoder, filter := g.tokenizer.NewStream(r.Prompt), stopFilter{stops: r.Stop}
	for e := range g.events(ctx, r) {
		if e.err != nil {
			return last, e.err
		}
		if e.isEnd() {
			text, stopped := filter.pass(decoder.Flush())
			if stopped {
				e.reason = StopString
			}
			return Piece{Text: text + filter.held, Token: -1, Reused: e.reused, Reason: e.reason}, nil
		}
		text, err := decoder.Next(e.token)
		if err != nil {
			return last, err
		}
		text, stopped := filter.pass(text)
		if !yield(Piece{Text: text, Token: e.token, LogProb: e.logProb, Reused: e.reused}) {
			break
		}
		if stopped {
			return Piece{Token: -1, Reused: e.reused, Reason: StopString}, nil
		}
	}
	return last, nil
}

// stopFilter passes on a text as far as it is sure to come before any of some strings.
type stopFilter struct {
	stops []string
	held  string // the beginning of one, perhaps
}

func (f *stopFilter) pass(more string) (sure string, stopped bool) {
	text := f.held + more
	end := len(text)
	for _, stop := range f.stops {
		if at := strings.Index(text, stop); at >= 0 {
			end, stopped = min(end, at), true
		}
	}
	if stopped {
		f.held = ""
		return text[:end], true
	}
	for _, stop := range f.stops {
		for at := max(len(text)-len(stop), 0); at < end; at++ {
			if strings.HasPrefix(stop, text[at:]) {
				end = at
			}
		}
	}
	f.held = text[end:]
	return text[:end], false
}
