package finetune

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// Any other role is taken for a slip, since a template would pass over the message or fail to train on it.
var roles = []string{"system", "developer", "user", "assistant", "tool", "ipython"}

// readMessage returns a message in the form that all templates take, and whether it may be trained on.
func readMessage(raw fields) (message tokenizer.Message, train bool, err error) {
	if message.Role, err = get[string](raw, "role", "a string"); err != nil {
		return message, false, err
	}
	if !slices.Contains(roles, message.Role) {
		return message, false, fmt.Errorf(`"role" is %.40q; want one of %s`, message.Role, strings.Join(roles, ", "))
	}
	weight, err := get[*float64](raw, "weight", "0 or 1")
	if err != nil || (weight != nil && *weight != 0 && *weight != 1) {
		return message, false, fmt.Errorf(`"weight" must be 0 or 1, and is %.40s`, raw["weight"])
	}
	if err := parseArguments(raw); err != nil {
		return message, false, err
	}
	if message.Content, err = content(raw); err != nil {
		return message, false, err
	}
	for _, name := range []string{"role", "content", "weight"} {
		delete(raw, name)
	}
	if len(raw) > 0 {
		message.Extra, err = json.Marshal(raw)
	}
	return message, weight == nil || *weight == 1, err
}

// content joins a list of text parts, which many templates would print as a list.
func content(message fields) (string, error) {
	if !message.has("content") && !message.has("tool_calls") {
		return "", errors.New(`it has no "content"`)
	}
	if !bytes.HasPrefix(message["content"], []byte("[")) {
		return get[string](message, "content", "a string")
	}
	parts, err := get[[]struct{ Type, Text string }](message, "content", "a string or a list of text parts")
	var text strings.Builder
	for _, part := range parts {
		if err == nil && part.Type != "text" {
			err = fmt.Errorf("a part of its content has the type %.40q, and only text can be trained on", part.Type)
		}
		text.WriteString(part.Text)
	}
	return text.String(), err
}

type toolCall struct {
	ID       string `json:"id,omitempty"`
	Type     string `json:"type,omitempty"`
	Function struct {
		Name      string          `json:"name"`
		Arguments json.RawMessage `json:"arguments"`
	} `json:"function"`
}

// parseArguments turns arguments that are a string, as OpenAI has them, into the object that templates expect.
// It also removes an empty list of calls, which some templates take for a call.
func parseArguments(message fields) error {
	calls, err := get[[]json.RawMessage](message, "tool_calls", "a list")
	if len(calls) == 0 {
		delete(message, "tool_calls")
		return err
	}
	for i, raw := range calls {
		var call toolCall
		if json.Unmarshal(raw, &call) != nil || !bytes.HasPrefix(call.Function.Arguments, []byte(`"`)) {
			continue
		}
		call.Function.Arguments = bytes.TrimSpace(unquoted(call.Function.Arguments))
		if call.Function.Arguments[0] != '{' {
			return fmt.Errorf("the arguments of tool call %d are not a JSON object", i+1)
		}
		if calls[i], err = json.Marshal(call); err != nil {
			return err
		}
	}
	message["tool_calls"], err = json.Marshal(calls)
	return err
}
