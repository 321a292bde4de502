package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/jinja"
)

// An answer is the place of an assistant's turn in a rendered conversation.
type answer struct {
	jinja.Span      // from the end of the header to the end of the content
	limit      int  // its end token starts before this
	marked     bool // by a generation block
	callsTools bool
}

// probe takes the place of a message's content. No real content starts or ends as it does.
const probe = "\U0010FFFD"

// maxTail is how much of a prompt's end is compared to find a header.
const maxTail = 256

// findAnswers finds the assistant's turns in text, which is the whole conversation. It cannot rely on a shorter
// conversation giving the start of that text: templates drop old reasoning, and move the system prompt.
func (c *conversation) findAnswers(text string) (answers []answer, err error) {
	done := 0
	for i := range c.messages {
		if role, _ := c.message(i).Get("role"); role != "assistant" {
			continue
		}
		content, err := c.locate(text, i)
		if err != nil {
			return nil, fmt.Errorf("message %d: %w", i+1, err)
		}
		a := answer{Span: content, limit: len(text), callsTools: len(toolCalls(c.message(i))) > 0}
		a.From = c.headerEnd(text[:content.From], min(done, content.From), i)
		for j := i + 1; j < len(c.messages); j++ {
			if next, err := c.locate(text, j); err == nil && next.From >= a.To {
				a.limit = next.From
				break
			}
		}
		answers, done = append(answers, a), a.To
	}
	return answers, nil
}

func (c *conversation) message(i int) *jinja.Dict { return c.messages[i].(*jinja.Dict) }

func toolCalls(message *jinja.Dict) jinja.List {
	value, _ := message.Get("tool_calls")
	calls, _ := value.(jinja.List)
	return calls
}

// locate returns the part of text that message i's content and tool calls are in.
func (c *conversation) locate(text string, i int) (jinja.Span, error) {
	content, hasContent := c.difference(text, i, withProbedContent(c.message(i)))
	if len(toolCalls(c.message(i))) == 0 {
		if !hasContent {
			return content, errors.New("the chat template does not write its content")
		}
		return content, nil
	}
	// Only the start of this difference counts, since a later turn may repeat the function's name.
	call, hasCall := c.difference(text, i, withProbedCall(c.message(i)))
	switch {
	case !hasCall:
		return call, errors.New("the chat template does not write its tool_calls")
	case !hasContent:
		return jinja.Span{From: call.From, To: call.From}, nil
	}
	return jinja.Span{From: min(content.From, call.From), To: max(content.To, call.From)}, nil
}

// difference returns the part of text that changes when message i is replaced. A template may refuse the
// replacement, as some refuse a content beside tool calls: then nothing is found.
func (c *conversation) difference(text string, i int, replacement *jinja.Dict) (_ jinja.Span, found bool) {
	messages := slices.Clone(c.messages)
	messages[i] = replacement
	other, err := c.render(messages, false)
	if err != nil || other.Text == text {
		return jinja.Span{}, false
	}
	from := commonPrefix(text, other.Text)
	return jinja.Span{From: from, To: len(text) - commonSuffix(text[from:], other.Text[from:])}, true
}

func withProbedContent(message *jinja.Dict) *jinja.Dict {
	content, _ := message.Get("content")
	if _, inParts := content.(jinja.List); !inParts {
		return with(message, "content", probe)
	}
	part := with(&jinja.Dict{}, "type", "text")
	part.Set("text", probe)
	return with(message, "content", jinja.List{part})
}

// withProbedCall renames the function that a message calls last.
func withProbedCall(message *jinja.Dict) *jinja.Dict {
	calls := slices.Clone(toolCalls(message))
	call, ok := calls[len(calls)-1].(*jinja.Dict)
	if !ok {
		return message
	}
	value, _ := call.Get("function")
	if function, ok := value.(*jinja.Dict); ok {
		calls[len(calls)-1] = with(call, "function", with(function, "name", probe))
	} else {
		calls[len(calls)-1] = with(call, "name", probe)
	}
	return with(message, "tool_calls", calls)
}

func with(fields *jinja.Dict, name string, value jinja.Value) *jinja.Dict {
	fields = fields.Clone()
	fields.Set(name, value)
	return fields
}

// headerEnd returns where the model starts to write message i: the place of text, at or after from, that
// looks like the end of its prompt. Text stops at the message's content, which is the answer if there is no such place.
func (c *conversation) headerEnd(text string, from, i int) int {
	prompt, err := c.render(c.messages[:i], true)
	if i == 0 || err != nil {
		return len(text)
	}
	if strings.HasPrefix(text, prompt.Text) && len(prompt.Text) >= from {
		return len(prompt.Text)
	}
	// An earlier turn may keep only the start of the header, without a <think> say.
	if history, err := c.render(c.messages[:i], false); err == nil {
		header := prompt.Text[commonPrefix(prompt.Text, history.Text):]
		for header = header[:min(len(header), maxTail)]; header != ""; header = header[:len(header)-1] {
			if at := strings.LastIndex(text[from:], header); at >= 0 {
				return from + at + len(header)
			}
		}
	}
	// The header is the end of the turn before, such as [/INST].
	tail := prompt.Text[max(0, len(prompt.Text)-maxTail):]
	end, longest := len(text), 0
	for at := len(text); at >= from && longest < len(tail); at-- {
		if n := commonSuffix(text[:at], tail); n > longest {
			end, longest = at, n
		}
	}
	return end
}

func commonPrefix(a, b string) (n int) {
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}

func commonSuffix(a, b string) (n int) {
	for n < len(a) && n < len(b) && a[len(a)-1-n] == b[len(b)-1-n] {
		n++
	}
	return n
}
