package pretrained

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	configFile         = "config.json"
	generationFile     = "generation_config.json"
	weightsFile        = "model.safetensors"
	adapterConfigFile  = "adapter_config.json"
	adapterWeightsFile = "adapter_model.safetensors"

	maxConfigBytes    = 4 << 20
	maxCompanionBytes = 256 << 20 // Gemma's tokenizer has 32 MiB
)

func readSmallFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }() // it is only read
	data, err := io.ReadAll(io.LimitReader(file, maxCompanionBytes+1))
	if len(data) > maxCompanionBytes {
		return nil, fmt.Errorf("%s is longer than the limit of %d MiB", path, maxCompanionBytes>>20)
	}
	return data, err
}

// decodeConfig sets the fields that a JSON object has, and leaves the others as they are.
func decodeConfig[T any](data []byte, into *T) error {
	if len(data) > maxConfigBytes {
		return fmt.Errorf("it is longer than the limit of %d MiB", maxConfigBytes>>20)
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return err
	}
	err = json.Unmarshal(text, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return fmt.Errorf("%s is a JSON %s; want a value of type %v", wrong.Field, wrong.Value, wrong.Type)
	}
	return err
}

func encodeConfig[T any](config T) ([]byte, error) {
	text, err := json.MarshalIndent(config, "", "  ")
	return append(text, '\n'), err
}

// isUnset reports whether a setting is absent, or has a value by which Python's libraries leave a feature off.
func isUnset(setting json.RawMessage) bool {
	var list []json.RawMessage
	var object map[string]json.RawMessage
	return len(setting) == 0 || string(setting) == "false" ||
		json.Unmarshal(setting, &list) == nil && len(list) == 0 || json.Unmarshal(setting, &object) == nil && len(object) == 0
}

// oneOrMore is a list that JSON may give as its only element.
type oneOrMore[T any] []T

func (l *oneOrMore[T]) UnmarshalJSON(data []byte) error {
	if data[0] != '[' && string(data) != "null" {
		data = fmt.Appendf(nil, "[%s]", data)
	}
	*l = nil
	return json.Unmarshal(data, (*[]T)(l))
}
