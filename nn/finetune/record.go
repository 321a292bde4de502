package finetune

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// fields is a JSON object. A null counts as absent, as in files that were saved from a table.
type fields map[string]json.RawMessage

func (f fields) has(name string) bool { return f[name] != nil && string(f[name]) != "null" }

// get reads a field, if it is there. want describes its type.
func get[T any](f fields, name, want string) (value T, err error) {
	if f.has(name) && json.Unmarshal(f[name], &value) != nil {
		return value, fmt.Errorf("%q must be %s, and is %.40s", name, want, f[name])
	}
	return value, nil
}

// unquoted returns the JSON that a string holds, as some tools save a list or an object, or else the value itself.
func unquoted(value json.RawMessage) json.RawMessage {
	var text string
	if json.Unmarshal(value, &text) == nil && json.Valid([]byte(text)) {
		return json.RawMessage(text)
	}
	return value
}

// An encoder turns records into tokens.
type encoder struct {
	tokenizer  *tokenizer.Tokenizer
	variables  map[string]any
	now        time.Time
	vocabulary int
}

func (e *encoder) record(data json.RawMessage) (example, error) {
	var record fields
	if json.Unmarshal(data, &record) != nil || record == nil {
		return example{}, fmt.Errorf("a record must be a JSON object, and this is %.40s", data)
	}
	switch {
	case record.has("messages"):
		return e.conversation(record, "messages")
	case record.has("prompt") && record.has("completion") && record["prompt"][0] == '[':
		return e.conversation(record, "prompt", "completion")
	case record.has("prompt") && record.has("completion"):
		prompt, promptErr := get[string](record, "prompt", "a string or a list of messages")
		completion, completionErr := get[string](record, "completion", "a string, as the prompt is")
		if err := errors.Join(promptErr, completionErr); err != nil {
			return example{}, err
		}
		return e.compact(e.tokenizer.CompletionExample(prompt, completion))
	case record.has("text"):
		text, err := get[string](record, "text", "a string")
		if err != nil {
			return example{}, err
		}
		return e.text(text)
	}
	maps.DeleteFunc(record, func(name string, _ json.RawMessage) bool { return !record.has(name) })
	return example{}, fmt.Errorf(`a record needs "messages", "prompt" and "completion", or "text", and this has %.40q`, slices.Sorted(maps.Keys(record)))
}

func (e *encoder) text(text string) (example, error) {
	if strings.TrimSpace(text) == "" {
		return example{}, nil
	}
	x, err := e.compact(e.tokenizer.CompletionExample("", text))
	x.isText = true
	return x, err
}

// conversation joins some lists of messages, and trains on the answers in the last.
func (e *encoder) conversation(record fields, lists ...string) (example, error) {
	chat, err := e.settings(record)
	if err != nil {
		return example{}, err
	}
	var wanted []bool // for each answer
	for i, list := range lists {
		messages, err := get[[]fields](record, list, "a list of messages")
		if err != nil {
			return example{}, err
		}
		for j, raw := range messages {
			message, train, err := readMessage(raw)
			if err != nil {
				return example{}, fmt.Errorf("%s, item %d: %w", list, j+1, err)
			}
			chat.Messages = append(chat.Messages, message)
			if message.Role == "assistant" {
				wanted = append(wanted, train && i == len(lists)-1)
			}
		}
	}
	if !slices.Contains(wanted, true) {
		return example{}, fmt.Errorf("%q has no answer to learn: no message with the role assistant", lists[len(lists)-1])
	}
	x, err := e.compact(e.tokenizer.ChatExample(chat))
	if err != nil || !slices.Contains(wanted, false) {
		return x, err
	}
	return x, x.keepAnswers(wanted)
}

// settings returns a record's chat without its messages.
func (e *encoder) settings(record fields) (tokenizer.Chat, error) {
	for _, name := range []string{"tools", "chat_template_kwargs"} {
		record[name] = unquoted(record[name])
	}
	tools, toolsErr := get[[]json.RawMessage](record, "tools", "a list")
	own, ownErr := get[fields](record, "chat_template_kwargs", "an object")
	chat := tokenizer.Chat{Tools: tools, Variables: map[string]any{}, Time: e.now}
	maps.Copy(chat.Variables, e.variables)
	for name, value := range own {
		if own.has(name) {
			chat.Variables[name] = value
		}
	}
	return chat, errors.Join(toolsErr, ownErr)
}

func (e *encoder) compact(from tokenizer.Example, err error) (example, error) {
	if err != nil {
		return example{}, err
	}
	x := example{ids: make([]int32, len(from.IDs)), train: slices.Clone(from.Train)}
	for i, id := range from.IDs {
		if id >= e.vocabulary {
			text, _ := e.tokenizer.Decode([]int{id})
			return example{}, fmt.Errorf("the token %q has id %d, and the model's vocabulary is %d", text, id, e.vocabulary)
		}
		x.ids[i] = int32(id)
	}
	return x, nil
}
