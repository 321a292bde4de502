package tokenizer

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/jinja"
)

// A Message is one turn of a conversation. In JSON it is one object with all of its fields.
type Message struct {
	Role    string // system, user, assistant, tool, or another that the template knows
	Content string

	// Extra is a JSON object with any other fields that the template reads, such as tool_calls.
	// A content here, a list of parts or null, takes the place of Content.
	Extra json.RawMessage
}

// UnmarshalJSON implements json.Unmarshaler.
func (m *Message) UnmarshalJSON(data []byte) error {
	var fields object
	if json.Unmarshal(data, &fields) != nil || fields == nil {
		return fmt.Errorf("a message must be an object with a role and a content, and this is %.40s", data)
	}
	*m = Message{}
	if json.Unmarshal(fields["role"], &m.Role) != nil || m.Role == "" {
		return fmt.Errorf("a message needs a role, and this has none: %.60s", data)
	}
	delete(fields, "role")
	switch content := fields["content"]; {
	case content == nil:
		fields["content"] = json.RawMessage("null")
	case content[0] == '"':
		if err := json.Unmarshal(content, &m.Content); err != nil {
			return err
		}
		delete(fields, "content")
	case content[0] != '[' && content[0] != 'n':
		return fmt.Errorf("a message's content must be a string or a list of parts, and this is %.40s", content)
	}
	if len(fields) == 0 {
		return nil
	}
	var err error
	m.Extra, err = json.Marshal(fields)
	return err
}

// MarshalJSON implements json.Marshaler.
func (m Message) MarshalJSON() ([]byte, error) {
	fields := map[string]any{"role": m.Role, "content": m.Content}
	if len(bytes.TrimSpace(m.Extra)) > 0 {
		var extra object
		if err := json.Unmarshal(m.Extra, &extra); err != nil {
			return nil, fmt.Errorf("tokenizer.Message: Extra: %w", err)
		}
		for name, value := range extra {
			fields[name] = value
		}
	}
	return json.Marshal(fields)
}

// value returns the message as transformers gives it to a template.
func (m Message) value() (*jinja.Dict, error) {
	if m.Role == "" {
		return nil, errors.New("it has no role")
	}
	fields := &jinja.Dict{}
	fields.Set("role", m.Role)
	fields.Set("content", m.Content)
	if len(m.Extra) == 0 {
		return fields, nil
	}
	extra, err := parseObject(m.Extra)
	if err != nil {
		return nil, fmt.Errorf("its Extra: %w", err)
	}
	fields.Update(extra)
	fields.DeleteNones()
	// Templates read an answer's reasoning under different names.
	for _, name := range []string{"reasoning_content", "thinking", "reasoning"} {
		if reasoning, ok := fields.Get(name); ok {
			fields.Set("reasoning_content", reasoning)
			if _, ok := fields.Get("thinking"); !ok {
				fields.Set("thinking", reasoning)
			}
			break
		}
	}
	return fields, nil
}

func parseObject(data json.RawMessage) (*jinja.Dict, error) {
	value, err := jinja.FromJSON(data)
	if err != nil {
		return nil, err
	}
	fields, ok := value.(*jinja.Dict)
	if !ok {
		return nil, errors.New("it is not a JSON object")
	}
	return fields, nil
}
