package main

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
	"github.com/fusegrad/fusegrad/ops/cuda"
)

// enter goes to a new folder with a text that follows a grammar.
func enter(t *testing.T) {
	t.Chdir(t.TempDir())
	var text strings.Builder
	for r, i := rand.New(rand.NewPCG(1, 2)), 0; i < 3000; i++ {
		words := strings.Fields([]string{"the a one", "red blue", "ray beam", "strikes leaves", "glass water air", "."}[i%6])
		text.WriteString(words[r.IntN(len(words))] + " ")
	}
	require.NoError(t, os.WriteFile("text", []byte(text.String()), 0o644))
}

// printed stops the run, as Ctrl-C would, once it has seen some text.
type printed struct {
	strings.Builder
	stopAt string
	stop   func()
}

func (p *printed) Write(line []byte) (int, error) {
	if p.stopAt != "" && strings.Contains(string(line), p.stopAt) {
		p.stop()
	}
	return p.Builder.Write(line)
}

const small = "-text text -steps 40 -batch 6 -context 12 -layers 1 -width 16 -heads 2 -rate 0.02 -words 12 -plot= "

func command(t *testing.T, args, stopAt string) (string, error) {
	if cuda.Count() > 0 {
		args += " -device cuda"
	}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	out := &printed{stopAt: stopAt, stop: stop}
	o, err := parse(strings.Fields(args), out)
	if err == nil {
		err = run(ctx, o, out)
	}
	return out.String(), err
}

func succeed(t *testing.T, args, stopAt string) string {
	t.Helper()
	out, err := command(t, args, stopAt)
	require.NoError(t, err)
	return out
}

func heldOut(t *testing.T, out string) (losses []float64) {
	for _, m := range regexp.MustCompile(`held out (\d+\.\d+)`).FindAllStringSubmatch(out, -1) {
		loss, err := strconv.ParseFloat(m[1], 64)
		require.NoError(t, err)
		losses = append(losses, loss)
	}
	require.Len(t, losses, reportsPerRun)
	return losses
}

func TestAnInterruptedRunEndsAsAWholeOneDoes(t *testing.T) {
	for _, variant := range []string{"-dtype f32", "-dtype bf16 -classic", "-dtype f16 -accumulate 2"} {
		enter(t)
		whole := succeed(t, small+variant+" -checkpoint whole", "")
		require.Less(t, heldOut(t, whole)[reportsPerRun-1], 1.2, "guessing by frequency gives 2.5")
		require.Contains(t, succeed(t, small+variant+" -checkpoint parts", "step   12/40"), "saved step 13")
		resumed := succeed(t, "-text text -words 12 -checkpoint parts -resume", "")
		_, sample, _ := strings.Cut(whole, "sample: ")
		require.True(t, strings.HasSuffix(resumed, sample), resumed)
		require.Equal(t, "sample: "+sample, succeed(t, "-words 12 -checkpoint parts -sample", ""))
		require.FileExists(t, "gpt-loss.png")
	}
}

func TestRanksFollowOneProcess(t *testing.T) {
	enter(t)
	out := succeed(t, small+"-dropout 0", "")
	if mpi.Launched() {
		t.Log(out)
		return
	}
	shared, err := mpitest.Launch(t, 4, time.Minute, nil, "-test.v")
	require.NoError(t, err, shared)
	require.InDeltaSlice(t, heldOut(t, out), heldOut(t, shared), 1e-3)
}

func TestBadInputGetsAMessage(t *testing.T) {
	enter(t)
	succeed(t, small+"-steps 1", "")
	other := filepath.Join(t.TempDir(), "other")
	require.NoError(t, os.WriteFile(other, []byte(strings.Repeat("some more words ", 100)), 0o644))
	for args, message := range map[string]string{
		small:                                "gpt.safetensors exists; go on from it with -resume",
		"-resume -text text -width 32":       "-width is 32, and gpt.safetensors has 16",
		"-resume -text " + other:             "was trained on another text than other",
		"-sample -checkpoint text":           "text: it is not in the safetensors format",
		"-resume -checkpoint missing":        "missing",
		small + "-checkpoint a -context 400": "text is too short to learn from",
		small + "-checkpoint a -heads 3":     "Width, Heads and KeyHeads are 16, 3 and 3",
		small + "-checkpoint a -batch 0":     "-batch is 0",
		small + "-checkpoint a -dtype f8":    `-dtype is "f8"`,
		small + "-checkpoint b -plot a.xyz":  "-plot a.xyz",
		small + "-checkpoint no/folder":      "saving no/folder",
	} {
		_, err := command(t, args, "")
		require.ErrorContains(t, err, message, args)
	}
}
