package finetune

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/nn"
)

func file(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// chats has answers of several lengths, so that rows differ in their targets.
func chats(count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, `{"messages": [{"role": "user", "content": "%d?"}, {"role": "assistant", "content": "é%s"}]}`+"\n", i, strings.Repeat("ab", i%5))
	}
	return text.String()
}

func smallRun(t *testing.T, family string) Config {
	t.Helper()
	return Config{
		Model: modeltest.ChatFolder(t, family), Out: t.TempDir(), Data: file(t, "chats.jsonl", chats(24)),
		Recipe: Recipe{Length: 80, LearningRate: 0.01, HeldOut: 0.2}, Steps: 6,
	}
}

// train runs c into a new folder, which it returns.
func train(t *testing.T, c Config) (Report, string) {
	t.Helper()
	c.Out = filepath.Join(t.TempDir(), "out")
	report, err := Run(t.Context(), c)
	require.NoError(t, err)
	require.True(t, report.Finished())
	return report, c.Out
}

func weights(t *testing.T, params *nn.Params) (all []float64) {
	t.Helper()
	for _, p := range params.All() {
		all = append(all, modeltest.Floats(t, p.Value())...)
	}
	return all
}

// onLine is a log that calls a function with each line.
type onLine func(line string)

func (f onLine) Write(line []byte) (int, error) {
	f(string(line))
	return len(line), nil
}
