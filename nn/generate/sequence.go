package generate

import (
	"errors"
	"math/rand/v2"
	"slices"
)

// sequence is a request in progress. Only its mailbox is shared with the reader.
type sequence struct {
	Request
	*mailbox
	tokens []int // the prompt, and what has been drawn
	limit  int   // of len(tokens)
	lora   lora
	ends   []int
	random *rand.PCG

	slot    *slot // of its adapter, once it has been admitted
	pages   []*page
	cached  int // how many of the tokens have their keys and values in the pages
	reused  int
	started bool
}

func (g *Generator) newSequence(r Request, adapter lora) *sequence {
	s := &sequence{
		Request: r, mailbox: newMailbox(), tokens: slices.Clip(r.Prompt), limit: g.ContextLength(),
		lora: adapter, ends: r.StopTokens, random: rand.NewPCG(r.Seed, 0),
	}
	if r.MaxTokens > 0 {
		s.limit = len(r.Prompt) + r.MaxTokens
	}
	if !r.IgnoreEnd {
		s.ends = slices.Concat(s.ends, g.endTokens)
	}
	return s
}

// pending is how many tokens the model has yet to read before it can draw another.
func (s *sequence) pending() int { return len(s.tokens) - s.cached }

// mayGrow reports whether it could need another page. The last token is never stored.
func (s *sequence) mayGrow() bool { return len(s.pages) < pagesFor(s.limit-1) }

func (s *sequence) fail(err error) { s.send(event{err: err}) }

// accept takes what the sampler drew.
func (s *sequence) accept(token int, logProb float64) {
	switch {
	case token < 0:
		s.fail(errors.New("the logits are not finite; look for NaN or infinity in the weights of the model and the adapter"))
	case slices.Contains(s.ends, token):
		s.send(event{reason: EndToken, reused: s.reused})
	default:
		s.tokens = append(s.tokens, token)
		s.send(event{token: token, logProb: logProb, reused: s.reused})
		if len(s.tokens) == s.limit {
			s.send(event{reason: Length, reused: s.reused})
		}
	}
}
