package pretrained_test

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/modeltest"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

type tensors = map[string]tensorfile.Tensor

var batch = modeltest.RandomBatch(2, 12)

func get[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errorOf[T any](_ T, err error) error { return err }

func onEachFamily(t *testing.T, test func(t *testing.T, folder string)) {
	for _, family := range modeltest.Families {
		t.Run(family, func(t *testing.T) { test(t, modeltest.Folder(t, family)) })
	}
}

func logitsOf(t *testing.T, folder string) []float64 {
	t.Helper()
	return modeltest.Logits(t, modeltest.Load(t, folder), batch.IDs)
}

func write(t *testing.T, folder, name, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(folder, name)), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600))
}

func read(folder, name string) string { return string(get(os.ReadFile(filepath.Join(folder, name)))) }

// configure adds some fields to a file's JSON object, or replaces them.
func configure(t *testing.T, folder, name, fields string) {
	t.Helper()
	var all map[string]json.RawMessage
	require.NoError(t, json.Unmarshal([]byte(read(folder, name)), &all))
	require.NoError(t, json.Unmarshal([]byte("{"+fields+"}"), &all))
	write(t, folder, name, string(get(json.Marshal(all))))
}

func readTensors(t *testing.T, folder, name string) tensors {
	t.Helper()
	all := tensors{}
	require.NoError(t, tensorfile.Read(filepath.Join(folder, name), func(f *tensorfile.File) error {
		for _, name := range f.Names() {
			stored, shape, err := f.Describe(name)
			require.NoError(t, err)
			all[name] = tensorfile.Tensor{Buffer: get(f.Tensor(name, stored, shape)), Sizes: shape}
		}
		return nil
	}))
	return all
}

func editTensors(t *testing.T, folder, name string, edit func(tensors)) {
	t.Helper()
	all := readTensors(t, folder, name)
	edit(all)
	require.NoError(t, tensorfile.Write(filepath.Join(folder, name), all, nil))
}

func renaming(from, to string) func(tensors) {
	return func(all tensors) {
		old := maps.Clone(all)
		clear(all)
		for name, t := range old {
			all[strings.Replace(name, from, to, 1)] = t
		}
	}
}

// trainedAdapter has taken a few steps, so that it changes the model.
func trainedAdapter(t *testing.T, model *pretrained.Model, c pretrained.AdapterConfig) *pretrained.Adapter {
	t.Helper()
	adapter := get(model.NewAdapter(c))
	losses := modeltest.Train(t, batch.Loss(t, gorgonia.NewGraph(), model, pretrained.WithAdapter(adapter)), adapter.Params(), 0.01, 4)
	require.Less(t, losses[3], losses[0])
	return adapter
}
