package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/fusegrad/fusegrad/internal/jinja"
)

// ErrNoTemplate is the cause of an error when a model has no chat template, as base models often have none.
var ErrNoTemplate = errors.New("the model has no chat template: put one in its folder as chat_template.jinja, or give one with WithTemplate")

// A Chat is what a chat template reads.
type Chat struct {
	Messages []Message

	// Tools are the JSON schemas of the functions that the model may call. Their keys keep their order.
	Tools []json.RawMessage

	// Variables are the template's own settings, such as enable_thinking. Each must encode as JSON.
	Variables map[string]any

	// Time is the moment that a template takes for the present, if it writes the date. The zero value means now.
	Time time.Time
}

// A template is parsed when it is first used, so that a fault in it does not stop Encode.
type template func() (*jinja.Template, error)

func newTemplate(source string) template {
	return sync.OnceValues(func() (*jinja.Template, error) { return jinja.Parse(source) })
}

// HasTemplate reports whether the tokenizer has a chat template.
func (t *Tokenizer) HasTemplate() bool { return t.settings.templates[defaultTemplate] != nil }

// WithTemplate returns a tokenizer with another chat template, given as Jinja source.
func (t *Tokenizer) WithTemplate(source string) (*Tokenizer, error) {
	parsed := newTemplate(source)
	if _, err := parsed(); err != nil {
		return nil, fmt.Errorf("tokenizer.WithTemplate: %w", err)
	}
	other := *t
	other.settings.templates = map[string]template{defaultTemplate: parsed}
	return &other, nil
}

// Render returns a conversation as the chat template writes it.
func (t *Tokenizer) Render(chat Chat) (string, error) {
	text, err := t.render(chat, false)
	if err != nil {
		return "", fmt.Errorf("tokenizer.Render: %w", err)
	}
	return text, nil
}

// Prompt is Render with the header of the next answer at the end.
func (t *Tokenizer) Prompt(chat Chat) (string, error) {
	text, err := t.render(chat, true)
	if err != nil {
		return "", fmt.Errorf("tokenizer.Prompt: %w", err)
	}
	return text, nil
}

// EncodePrompt returns the ids of Prompt. It puts no tokens around them, since a template writes its own.
func (t *Tokenizer) EncodePrompt(chat Chat) ([]int, error) {
	text, err := t.render(chat, true)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.EncodePrompt: %w", err)
	}
	ids, err := t.ids(text)
	if err != nil {
		return nil, fmt.Errorf("tokenizer.EncodePrompt: %w", err)
	}
	return ids, nil
}

func (t *Tokenizer) render(chat Chat, header bool) (string, error) {
	c, err := t.newConversation(chat)
	if err != nil {
		return "", err
	}
	output, err := c.render(c.messages, header)
	return output.Text, err
}

// A conversation is a Chat in a template's own values, ready to be rendered in whole or in part.
type conversation struct {
	template  *jinja.Template
	messages  jinja.List
	variables map[string]jinja.Value
	now       time.Time
}

func (t *Tokenizer) newConversation(chat Chat) (c *conversation, err error) {
	chosen := t.settings.templates[defaultTemplate]
	if forTools := t.settings.templates[toolTemplate]; forTools != nil && len(chat.Tools) > 0 {
		chosen = forTools
	}
	if chosen == nil {
		return nil, ErrNoTemplate
	}
	if len(chat.Messages) == 0 {
		return nil, errors.New("the conversation has no messages")
	}
	c = &conversation{messages: make(jinja.List, len(chat.Messages)), now: chat.Time}
	if c.now.IsZero() {
		c.now = time.Now()
	}
	if c.template, err = chosen(); err != nil {
		return nil, fmt.Errorf("chat template: %w", err)
	}
	for i, message := range chat.Messages {
		if c.messages[i], err = message.value(); err != nil {
			return nil, fmt.Errorf("message %d: %w", i+1, err)
		}
	}
	c.variables, err = t.variables(chat)
	return c, err
}

func (t *Tokenizer) variables(chat Chat) (_ map[string]jinja.Value, err error) {
	variables := map[string]jinja.Value{"tools": nil, "documents": nil}
	for name, token := range t.settings.named {
		variables[name] = token
	}
	tools := make(jinja.List, len(chat.Tools))
	for i, tool := range chat.Tools {
		if tools[i], err = parseObject(tool); err != nil {
			return nil, fmt.Errorf("tool %d: %w", i+1, err)
		}
		variables["tools"] = tools
	}
	for name, value := range chat.Variables {
		if name == "messages" || name == "add_generation_prompt" {
			return nil, fmt.Errorf("the variable %s is not the caller's to set", name)
		}
		data, err := json.Marshal(value)
		if err == nil {
			variables[name], err = jinja.FromJSON(data)
		}
		if err != nil {
			return nil, fmt.Errorf("variable %s: %w", name, err)
		}
	}
	return variables, nil
}

// render writes some messages, and the header of an answer after them if asked.
func (c *conversation) render(messages jinja.List, header bool) (jinja.Output, error) {
	c.variables["messages"], c.variables["add_generation_prompt"] = messages, header
	output, err := c.template.Render(c.variables, c.now)
	if err != nil {
		return output, fmt.Errorf("chat template: %w", err)
	}
	return output, nil
}
