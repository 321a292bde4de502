package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
)

// settings is what the files beside tokenizer.json say.
type settings struct {
	named     map[string]string // bos_token, eos_token and their like, which a chat template may write
	ends      []int
	templates map[string]template // by name
}

// The names of the chat templates that are ever chosen.
const (
	defaultTemplate = "default"
	toolTemplate    = "tool_use"
)

// object is a JSON object whose values are read when they are needed.
type object map[string]json.RawMessage

func readSettings(folder string, t *Tokenizer) (s settings, err error) {
	files := map[string]object{}
	for _, name := range []string{"tokenizer_config", "special_tokens_map", "generation_config", "config", "chat_template"} {
		if files[name], err = readObject(filepath.Join(folder, name+".json")); err != nil {
			return s, err
		}
	}
	s.named = namedTokens(files["special_tokens_map"], files["tokenizer_config"])
	if s.templates, err = readTemplates(folder, files["tokenizer_config"], files["chat_template"]); err != nil {
		return s, err
	}
	if id, ok := t.ID(s.named["eos_token"]); ok {
		s.ends = []int{id}
	}
	ends := endsIn(files["generation_config"])
	if len(ends) == 0 {
		ends = endsIn(files["config"])
	}
	for _, id := range ends {
		if 0 <= id && id < t.Size() && !slices.Contains(s.ends, id) {
			s.ends = append(s.ends, id)
		}
	}
	// GPT-2 names its tokens by their ids alone.
	if s.named["eos_token"] == "" && len(s.ends) > 0 {
		s.named["eos_token"] = t.tokens[s.ends[0]]
	}
	return s, nil
}

// readObject returns nil for a file that does not exist.
func readObject(path string) (o object, err error) {
	data, err := readFile(path, maxSettingsBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(data, &o); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return o, nil
}

// namedTokens collects the settings that name a token, as a string or as an object. A later file wins.
func namedTokens(files ...object) map[string]string {
	named := map[string]string{}
	for _, file := range files {
		for key, value := range file {
			if !strings.HasSuffix(key, "_token") {
				continue
			}
			var token addedToken
			if json.Unmarshal(value, &token.Content) != nil && json.Unmarshal(value, &token) != nil {
				continue // such as add_bos_token
			}
			if token.Content != "" {
				named[key] = token.Content
			}
		}
	}
	return named
}

// endsIn returns eos_token_id, which is a number or a list.
func endsIn(file object) []int {
	var one *int
	if json.Unmarshal(file["eos_token_id"], &one) == nil && one != nil {
		return []int{*one}
	}
	var several []int
	if json.Unmarshal(file["eos_token_id"], &several) != nil {
		return nil
	}
	return several
}

// readTemplates prefers templates in files of their own, as transformers does, to those in a configuration.
func readTemplates(folder string, configurations ...object) (map[string]template, error) {
	templates := map[string]template{}
	for name, file := range map[string]string{defaultTemplate: "chat_template.jinja", toolTemplate: "additional_chat_templates/tool_use.jinja"} {
		data, err := readFile(filepath.Join(folder, file), maxSettingsBytes)
		if err == nil {
			templates[name] = newTemplate(string(data))
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	for _, configuration := range configurations {
		value := configuration["chat_template"]
		if len(templates) > 0 || value == nil {
			continue
		}
		var one string
		if json.Unmarshal(value, &one) == nil {
			if one != "" {
				templates[defaultTemplate] = newTemplate(one)
			}
			continue
		}
		var several []struct{ Name, Template string }
		if err := json.Unmarshal(value, &several); err != nil {
			return nil, fmt.Errorf("%s: chat_template is neither a string nor a list of named templates", folder)
		}
		for _, named := range several {
			templates[named.Name] = newTemplate(named.Template)
		}
	}
	return templates, nil
}
