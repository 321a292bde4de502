package finetune

import (
	_ "embed"
	"encoding/json"
	"strings"

	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// sampleText is model-written. Each line is a question and a lighthouse keeper's answer, with a bar between them.
//
//go:embed sample.txt
var sampleText string

// sampleLength is short, so that so little data still makes enough steps.
const sampleLength = 256

// sample returns the data of a run that is given none: conversations, or completions for a model with no template.
// Every answer gets the same opening and closing, a habit that a model picks up in a few steps.
func sample(asConversations bool) (*dataFile, error) {
	file := &dataFile{name: "the sample data"}
	for line := range strings.Lines(sampleText) {
		question, answer, _ := strings.Cut(strings.TrimSpace(line), " | ")
		answer = "Keeper's log: " + answer + " The lamp is lit."
		record := map[string]any{"prompt": question + "\n", "completion": answer}
		if asConversations {
			record = map[string]any{"messages": []tokenizer.Message{{Role: "user", Content: question}, {Role: "assistant", Content: answer}}}
		}
		data, err := json.Marshal(record)
		if err != nil {
			return nil, err
		}
		file.records = append(file.records, rawRecord{len(file.records) + 1, data})
	}
	return file, nil
}
