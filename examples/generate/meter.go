package main

import (
	"fmt"
	"time"

	"github.com/fusegrad/fusegrad/nn/generate"
)

// meter times the prompt, which lasts until the first token, and the tokens after that.
type meter struct {
	start, first, last     time.Time
	prompt, reused, tokens int
	reason                 generate.Reason
}

func (m *meter) note(p generate.Piece) {
	if m.first.IsZero() {
		m.first, m.reused = time.Now(), p.Reused
	}
	if p.Reason != "" {
		m.reason = p.Reason
		return
	}
	m.tokens, m.last = m.tokens+1, time.Now()
}

func (m meter) String() string {
	if m.first.IsZero() {
		return string(m.reason)
	}
	text := fmt.Sprintf("prompt: %d tokens, %d of them cached, in %.2f s; answer: %d tokens", m.prompt, m.reused, m.first.Sub(m.start).Seconds(), m.tokens)
	if m.last.After(m.first) && m.tokens > 1 {
		text += fmt.Sprintf(", %.1f tokens a second", float64(m.tokens-1)/m.last.Sub(m.first).Seconds())
	}
	return fmt.Sprintf("%s; ended by: %s", text, m.reason)
}
