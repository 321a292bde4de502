package hub

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// WeightFiles lists the safetensors files of a folder that holds a [Model].
func WeightFiles(folder string) ([]string, error) {
	if _, err := os.Stat(filepath.Join(folder, modelWeights)); err == nil {
		return []string{modelWeights}, nil
	}
	return readShards(filepath.Join(folder, shardIndex))
}

// Companions lists the files that go with a model's weights when it is saved, by their names with slashes.
func Companions(folder string) (names []string) {
	older := []string{"tokenizer.model", "vocab.json", "merges.txt", "preprocessor_config.json", "processor_config.json"}
	for _, pattern := range slices.Concat(settingsFiles, []string{tokenizerFile}, older) {
		matches, _ := fs.Glob(os.DirFS(folder), pattern) // the patterns are our own
		names = append(names, matches...)
	}
	return names
}
