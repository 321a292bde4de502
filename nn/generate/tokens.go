package generate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
)

var errAbandoned = errors.New("the reader has left")

// Tokens yields the tokens that follow the prompt, and ends before the model's end token, or after r.MaxTokens.
// An error comes last, with the token −1, and concerns this request alone.
//
// The request starts when the loop does, and runs ahead of a slow reader. Leaving the loop, or cancelling ctx,
// frees its share of the cache before the next step.
func (g *Generator) Tokens(ctx context.Context, r Request) iter.Seq2[int, error] {
	r = r.detached()
	return func(yield func(int, error) bool) {
		fail := func(err error) { yield(-1, fmt.Errorf("generate.Tokens: %w", err)) }
		if len(r.Stop) > 0 {
			fail(errors.New("the request has Stop strings, which only Text can find; use that, or StopTokens"))
			return
		}
		for e := range g.events(ctx, r) {
			if e.err != nil {
				fail(e.err)
			}
			if e.isEnd() || !yield(e.token, nil) {
				return
			}
		}
	}
}

// events runs a request. The last event is its end.
func (g *Generator) events(ctx context.Context, r Request) iter.Seq[event] {
	return func(yield func(event) bool) {
		box, err := g.start(ctx, r)
		if err != nil {
			yield(event{err: err})
			return
		}
		defer box.send(event{err: errAbandoned})
		unwatch := context.AfterFunc(ctx, func() { box.send(event{err: ctx.Err()}) })
		defer unwatch()
		for {
			for _, e := range box.receive() {
				if ctx.Err() != nil {
					e = event{err: ctx.Err()}
				}
				if !yield(e) || e.isEnd() {
					return
				}
			}
		}
	}
}

func (g *Generator) start(ctx context.Context, r Request) (*mailbox, error) {
	if g == nil || g.batch == 0 {
		return nil, errors.New("the generator is nil or empty; make one with New")
	}
	if ctx == nil {
		return nil, errors.New("the context is nil")
	}
	if err := cmp.Or(g.check(&r), ctx.Err()); err != nil {
		return nil, err
	}
	adapter, err := g.inspect(r.Adapter)
	if err != nil {
		return nil, err
	}
	s := g.newSequence(r, adapter)
	return s.mailbox, g.submit(s)
}
