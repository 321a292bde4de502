package parity

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// needPython skips the test unless there is a Python to compare with, and returns its path.
func needPython(t *testing.T) string {
	t.Helper()
	python := os.Getenv("FUSEGRAD_PYTHON")
	if python == "" {
		t.Skip("set FUSEGRAD_PYTHON to a Python with torch, transformers, peft and trl")
	}
	return python
}

// runPython runs a script of this folder, with no access to the hub, and returns its standard output.
func runPython(t *testing.T, script string, args ...string) []byte {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), needPython(t), append([]string{script}, args...)...)
	cmd.Env = append(os.Environ(), "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_PROGRESS_BARS=1", "PYTHONDONTWRITEBYTECODE=1")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s:\n%s", script, &stderr)
	return stdout
}

// askPython runs a script with the paths of two JSON files: the request, and the reply that it must write.
func askPython[Reply any](t *testing.T, script string, request any) (reply Reply) {
	t.Helper()
	needPython(t)
	folder := t.TempDir()
	requestPath, replyPath := filepath.Join(folder, "request.json"), filepath.Join(folder, "reply.json")
	text, err := json.Marshal(request)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(requestPath, text, 0o600))
	runPython(t, script, requestPath, replyPath)
	text, err = os.ReadFile(replyPath)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &reply))
	return reply
}

// realModels returns the folder of each published model that FUSEGRAD_MODELS holds, by its name. If that is set, it must hold GPT-2.
func realModels(t *testing.T) map[string]string {
	t.Helper()
	models, folders := os.Getenv("FUSEGRAD_MODELS"), map[string]string{}
	if models == "" {
		return nil
	}
	require.FileExists(t, filepath.Join(models, "gpt2", "model.safetensors"))
	for _, name := range []string{"gpt2", "SmolLM2-135M-Instruct"} {
		if _, err := os.Stat(filepath.Join(models, name, "model.safetensors")); err == nil {
			folders[name] = filepath.Join(models, name)
		}
	}
	return folders
}

// needRealModels is realModels for a test that has nothing to do without them.
func needRealModels(t *testing.T) map[string]string {
	t.Helper()
	needPython(t)
	folders := realModels(t)
	if folders == nil {
		t.Skip("set FUSEGRAD_MODELS")
	}
	return folders
}
