package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

func command(t *testing.T, args ...string) (string, error) {
	t.Helper()
	o, err := parse(args, io.Discard)
	if err != nil {
		return "", err
	}
	var out strings.Builder
	err = run(t.Context(), o, &out)
	return out.String(), err
}

const folderVariable = "FINETUNE_TEST_OUT"

// A step has two rows, so the third rank has none.
func TestRanksTrainTheAdapterThatOneProcessDoes(t *testing.T) {
	folder := modeltest.ChatFolder(t, "llama")
	train := func(out string) string {
		output, err := command(t, "-model", folder, "-out", out, "-steps", "4", "-rate", "0.01", "-length", "200", "-step-tokens", "400")
		require.NoError(t, err)
		return output
	}
	if mpi.Launched() {
		train(os.Getenv(folderVariable))
		return
	}
	alone, shared := filepath.Join(t.TempDir(), "a"), filepath.Join(t.TempDir(), "b")
	output := train(alone)
	for _, want := range []string{"80 examples", "held-out loss before", "step 4/4", "tokens a second", "saved the adapter", "held-out loss after"} {
		require.Contains(t, output, want)
	}
	output, err := mpitest.Launch(t, 3, time.Minute, []string{folderVariable + "=" + shared})
	require.NoError(t, err, output)

	model := modeltest.Load(t, folder)
	logits := func(source string) []float64 {
		adapter, err := model.LoadAdapter(t.Context(), source)
		require.NoError(t, err)
		return modeltest.Logits(t, model, modeltest.RandomBatch(1, 9).IDs, pretrained.WithAdapter(adapter))
	}
	modeltest.Near(t, logits(alone), logits(shared), 1e-4, "logits")
}

func TestBadFlagsGetAMessage(t *testing.T) {
	for flags, want := range map[string]string{
		"chats.jsonl":           "name the data with -data FILE",
		"-epochs 0":             "-epochs is 0",
		"-memory 4":             "want a size such as",
		"-dtype f8":             `-dtype is "f8"`,
		"-device tpu":           `-device is "tpu"`,
		"-variables thinking=0": "-variables",
		"-template none.jinja":  "none.jinja",
	} {
		_, err := command(t, strings.Fields(flags)...)
		assert.ErrorContains(t, err, want)
	}
	o, err := parse([]string{"-memory", "1.5 GiB", "-targets", "q_proj, v_proj", "-held-out", "0"}, io.Discard)
	require.NoError(t, err)
	require.Equal(t, 3<<29, o.MemoryLimit)
	require.Equal(t, []string{"q_proj", "v_proj"}, o.Targets)
	require.Negative(t, o.HeldOut)
}
