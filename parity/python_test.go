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

// realModel returns the folder of a published model, or "" if FUSEGRAD_MODELS is not set.
func realModel(t *testing.T, name string) string {
	t.Helper()
	models := os.Getenv("FUSEGRAD_MODELS")
	if models == "" {
		return ""
	}
	folder := filepath.Join(models, name)
	require.DirExists(t, folder, "FUSEGRAD_MODELS must hold %s", name)
	return folder
}
