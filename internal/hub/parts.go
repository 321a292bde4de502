package hub

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Part says which files of a repository are wanted.
type Part int

const (
	// Model is the configuration and the safetensors weights. The generation
	// settings and the Tokenizer's files come too, where there are any.
	Model Part = iota
	// Tokenizer is tokenizer.json, with the settings and chat templates beside it.
	Tokenizer
	// Adapter is the configuration and the weights that peft saves.
	Adapter
)

const (
	modelConfig    = "config.json"
	modelWeights   = "model.safetensors"
	shardIndex     = "model.safetensors.index.json"
	tokenizerFile  = "tokenizer.json"
	templateFolder = "additional_chat_templates"
	adapterConfig  = "adapter_config.json"
	adapterWeights = "adapter_model.safetensors"

	maxIndexBytes = 64 << 20
)

// settingsFiles are patterns for the small files that go with a model or a tokenizer.
var settingsFiles = []string{
	modelConfig, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
	"chat_template.jinja", "chat_template.json", templateFolder + "/*.jinja",
}

// listing is the names of a repository's files, with slashes.
type listing []string

func (l listing) matching(patterns ...string) (names listing) {
	for _, name := range l {
		for _, pattern := range patterns {
			if matches, _ := path.Match(pattern, name); matches { // the patterns are our own
				names = append(names, name)
				break
			}
		}
	}
	return names
}

func (l listing) has(patterns ...string) bool { return len(l.matching(patterns...)) > 0 }

// choose returns the part's files, except for shards. The one that it cannot do without
// comes last, so that a download which is cut off never looks whole.
func (p Part) choose(files listing) (listing, error) {
	switch p {
	case Model:
		weights, err := chooseWeights(files)
		return append(files.matching(append(slices.Clone(settingsFiles), tokenizerFile)...), weights), err
	case Tokenizer:
		return append(files.matching(settingsFiles...), tokenizerFile), checkTokenizer(files)
	case Adapter:
		return listing{adapterConfig, adapterWeights}, checkAdapter(files)
	default:
		return nil, fmt.Errorf("there is no part %d", p)
	}
}

func chooseWeights(files listing) (string, error) {
	switch {
	case !files.has(modelConfig) && files.has(adapterConfig):
		return "", missing("it has no config.json, and is an adapter; load the model that its adapter_config.json names, and then the adapter")
	case files.has("*.gguf") && !files.has("*.safetensors"):
		return "", missing("it has GGUF weights and no model.safetensors; use the model that they were made from")
	case !files.has(modelConfig):
		return "", missing("it has no config.json; want a model as transformers' save_pretrained writes it")
	case files.has(modelWeights):
		return modelWeights, nil
	case files.has(shardIndex):
		return shardIndex, nil
	case files.has("pytorch_model*.bin", "*.pt", "*.pth"):
		return "", pickled(modelWeights, "AutoModelForCausalLM")
	default:
		return "", missing("it has neither model.safetensors nor model.safetensors.index.json")
	}
}

func pickled(wanted, class string) error {
	return missing(fmt.Sprintf("it has no %s, only pickled weights, which take Python to read; convert them there with "+
		"%s.from_pretrained(SOURCE).save_pretrained(FOLDER), or name a revision that has safetensors, such as NAME@refs/pr/1", wanted, class))
}

func checkTokenizer(files listing) error {
	switch {
	case files.has(tokenizerFile):
		return nil
	case files.has("tokenizer.model", "vocab.json"):
		return missing("it has no tokenizer.json, only an older format; convert that in Python with AutoTokenizer.from_pretrained(SOURCE).save_pretrained(FOLDER)")
	default:
		return missing("it has no tokenizer.json")
	}
}

func checkAdapter(files listing) error {
	switch {
	case !files.has(adapterConfig):
		return missing("it has no adapter_config.json; want an adapter as peft's save_pretrained writes it")
	case files.has(adapterWeights):
		return nil
	case files.has("adapter_model.bin"):
		return pickled(adapterWeights, "AutoPeftModelForCausalLM")
	default:
		return missing("it has no adapter_model.safetensors")
	}
}

// gather calls provide for each file of the part, which must then be in folder.
func (p Part) gather(folder string, files listing, provide func(file string) error) error {
	chosen, err := p.choose(files)
	if err != nil {
		return err
	}
	if err := provideAll(chosen, provide); err != nil || !slices.Contains(chosen, shardIndex) {
		return err
	}
	shards, err := readShards(filepath.Join(folder, shardIndex))
	if err != nil {
		return fmt.Errorf("%s: %w", shardIndex, err)
	}
	return provideAll(shards, provide)
}

func provideAll(files listing, provide func(file string) error) error {
	for _, file := range files {
		if !isLocal(file) {
			return fmt.Errorf("the file name %q leads out of the folder", file)
		}
	}
	for _, file := range files {
		if err := provide(file); err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
	}
	return nil
}

func readShards(index string) (listing, error) {
	file, err := os.Open(index)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return parseShards(file)
}

func parseShards(index io.Reader) (listing, error) {
	var parsed struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := decodeJSON(index, maxIndexBytes, &parsed); err != nil {
		return nil, err
	}
	if len(parsed.WeightMap) == 0 {
		return nil, errors.New("it has no weight_map")
	}
	return slices.Compact(slices.Sorted(maps.Values(parsed.WeightMap))), nil
}

func decodeJSON[T any](r io.Reader, limit int64, into *T) error {
	limited := &io.LimitedReader{R: withoutBOM(r), N: limit}
	err := json.NewDecoder(limited).Decode(into)
	if err != nil && limited.N == 0 {
		return fmt.Errorf("it is longer than the limit of %d MiB", limit>>20)
	}
	return err
}

func withoutBOM(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// checkFolder reports what keeps a folder from holding the part.
func (p Part) checkFolder(folder string) error {
	files, err := listFolder(folder)
	if err != nil {
		return err
	}
	return p.gather(folder, files, func(file string) error { return checkContents(filepath.Join(folder, file)) })
}

func listFolder(folder string) (files listing, err error) {
	entries, err := os.ReadDir(folder)
	for _, entry := range entries {
		files = append(files, entry.Name())
	}
	return files, err
}

// checkContents finds the stand-ins that git leaves for large files.
func checkContents(path string) error {
	const pointer = "version https://git-lfs"
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return missing("the file is missing")
	}
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	start, err := io.ReadAll(io.LimitReader(file, int64(len(pointer))))
	if string(start) == pointer {
		return errors.New("it is only a Git LFS pointer; run `git lfs pull` in the folder")
	}
	return err
}
