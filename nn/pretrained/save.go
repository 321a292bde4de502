package pretrained

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"

	"github.com/fusegrad/fusegrad/internal/tensorfile"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
)

// Save writes the weights as they now are, with the configuration, tokenizer, chat template and generation settings of the
// source, as a folder that transformers opens. A new folder appears whole or not at all. In one that exists, no file is
// replaced until all are written. To include an adapter, [Model.Merge] it first.
func (m *Model) Save(folder string) error {
	if err := m.save(folder); err != nil {
		return fmt.Errorf("pretrained.Model.Save: %w", err)
	}
	return nil
}

func (m *Model) save(folder string) error {
	if err := m.check(); err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(folder, adapterConfigFile)); err == nil {
		return fmt.Errorf("%s holds an adapter, which transformers would apply on top of this model; choose another folder", folder)
	}
	weights, weightsErr := encodeWeights(m.params, m.pieces, m.carried)
	if weightsErr != nil {
		return weightsErr
	}
	config, err := withDtype(m.companions[configFile], value.TypeOf(m.dtype).String())
	if err != nil {
		return err
	}
	contents := tensorfile.Contents{}
	for name, data := range m.companions {
		contents[name] = tensorfile.Bytes(data)
	}
	contents[configFile], contents[weightsFile] = tensorfile.Bytes(config), weights
	return tensorfile.WriteFolder(folder, contents)
}

func encodeWeights(params *nn.Params, pieces map[*nn.Param][]piece, carried map[string]tensorfile.Tensor) (func(io.Writer) error, error) {
	tensors := map[string]tensorfile.Tensor{}
	maps.Copy(tensors, carried)
	for _, p := range params.All() {
		weights, err := p.Fetch()
		if err != nil {
			return nil, err
		}
		all, parts := value.Spec{Dtype: weights.Dtype(), Shape: weights.Shape()}.Packed(weights), pieces[p]
		if parts == nil {
			parts = []piece{{p.Name(), weights.Shape()}}
		}
		size := all.Len / len(parts)
		for i, part := range parts {
			tensors[part.name] = tensorfile.Tensor{Buffer: all.Slice(i*size, size), Sizes: part.shape}
		}
	}
	return func(w io.Writer) error { return tensorfile.Encode(w, tensors, map[string]string{"format": "pt"}) }, nil
}

// withDtype names the weights' type in a configuration, since transformers would convert them to the one that it finds there.
func withDtype(config []byte, dtype string) (json.RawMessage, error) {
	var fields map[string]json.RawMessage
	err := decodeConfig(config, &fields)
	if err != nil {
		return nil, err
	}
	name := fmt.Appendf(nil, "%q", dtype)
	if _, found := fields["dtype"]; found {
		fields["dtype"] = name
	}
	if _, found := fields["torch_dtype"]; found || fields["dtype"] == nil {
		fields["torch_dtype"] = name
	}
	if text := fields["text_config"]; !isUnset(text) {
		if fields["text_config"], err = withDtype(text, dtype); err != nil {
			return nil, err
		}
	}
	return encodeConfig(fields)
}
