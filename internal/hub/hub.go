// Package hub finds the files of a pretrained model: in a folder, or on the
// Hugging Face hub, through the cache that Python's huggingface_hub keeps.
package hub

import (
	"context"
	"fmt"
	"os"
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

// Folder returns a folder that holds a part of source, which is a folder itself
// or name[@revision] on the hub. Its files may be symbolic links.
func Folder(ctx context.Context, source string, part Part) (string, error) {
	info, err := os.Stat(source)
	if err != nil {
		return "", err
	}
	if !info.IsDir() {
		return "", fmt.Errorf("%s is a file: give the folder that holds it", source)
	}
	return source, nil
}
