package ops_test

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/half"
)

func fileOf(t *testing.T, data []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, data, 0o644))
	return path
}

func safetensorsOf(t *testing.T, header string, data ...[]byte) string {
	return fileOf(t, slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), slices.Concat(data...)))
}

// gains is a checkpoint of one parameter, name.weight, of two ones.
func gains(dt tensor.Dtype, name string) (*nn.Checkpoint, *tensor.Dense) {
	c := &nn.Checkpoint{Params: nn.NewParams(dt, 1)}
	return c, get(nn.NewRMSNorm(c.Params, name, 2)).Weight.Value()
}

const twoGains = `"a.weight":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}`

func TestOnlyAskingForATensorOfAnotherTypeIsAnError(t *testing.T) {
	values := kernel.Elements[byte](packed(valueOf(tensor.Float32, []float64{3, 4}, 2)))
	for dtype, size := range map[string]int{
		"F4": 2, "F6_E2M3": 3, "F6_E3M2": 3, "F8_E4M3": 4, "F8_E5M2": 4, "F8_E8M0": 4, "F8_E4M3FNUZ": 4, "F8_E5M2FNUZ": 4,
		"BOOL": 4, "U16": 8, "C64": 32, "YET_TO_COME": 5,
	} {
		path := safetensorsOf(t, fmt.Sprintf(`{"b.weight":{"dtype":%q,"shape":[4],"data_offsets":[8,%d],"extra":1},%s,
			"empty":{"dtype":"F32","shape":[0,3],"data_offsets":[8,8]},"__metadata__":null}  `, dtype, 8+size, twoGains), values, make([]byte, size))
		c, weights := gains(tensor.Float32, "a")
		require.NoError(t, c.Load(path), dtype)
		require.Equal(t, []float64{3, 4}, floats(weights))
		require.Empty(t, get(nn.ReadMetadata(path)))
		c, _ = gains(tensor.Float32, "b")
		require.ErrorContains(t, c.Load(path), `tensor "b.weight" has type `+dtype+", which cannot be read as F32")
	}
}

func TestAWrongFileIsCalledWhatItIs(t *testing.T) {
	const index = "{\r\n  \"metadata\": {\"total_size\": 8},\r\n  \"weight_map\": {\"a.weight\": \"model-00001-of-00002.safetensors\"}\r\n}"
	c, _ := gains(tensor.Float32, "a")
	for text, message := range map[string]string{
		index:               "it is a shard index",
		"\ufeff" + index:    "it is a shard index",
		`{"weight_map":{}}`: "it is a shard index",
		`{"vocab_size":32}`: "it is not in the safetensors format: its header claims",
		"version https://git-lfs.github.com/spec/v1\n": "it is a Git LFS pointer",
		"PK\x03\x04\x00\x00\x08\x08\x00\x00":           "it is a zip archive",
		"GGUF\x03\x00\x00\x00\x00":                     "it is a GGUF file",
	} {
		path := fileOf(t, []byte(text))
		require.ErrorContains(t, c.Load(path), message)
		require.ErrorContains(t, errorOf(nn.ReadMetadata(path)), message)
	}
	for other, message := range map[string]string{
		`"b":{"dtype":"F8_E4M3","shape":[3],"data_offsets":[8,12]}`: `tensor "b": F8_E4M3 [3] does not fill its 4 bytes exactly`,
		`"b":{"dtype":"F4","shape":[9],"data_offsets":[8,12]}`:      `tensor "b": F4 [9] does not fill its 4 bytes exactly`,
		`"b":{"dtype":"U8","shape":[5],"data_offsets":[7,12]}`:      `tensor "b" begins at byte 7 of the data; want 8`,
		`"b":{"dtype":"U8","shape":[3],"data_offsets":[9,12]}`:      `tensor "b" begins at byte 9 of the data; want 8`,
		`"b":{"dtype":"U8","shape":[-4],"data_offsets":[8,12]}`:     `its header is damaged: tensor "b"`,
		`"b":{"dtype":"F32","data_offsets":[8,12]}`:                 `tensor "b": want a dtype, a shape, and two data_offsets`,
		`"__metadata__":{"step":1}`:                                 "its header is damaged: __metadata__",
		"\"__metadata__\":{\"a\":\"\xff\"}":                         "not a JSON object in UTF-8",
	} {
		require.ErrorContains(t, c.Load(safetensorsOf(t, "{"+twoGains+","+other+"}", make([]byte, 12))), message)
	}
}

func TestANumberTooLargeForItsParameterIsAnError(t *testing.T) {
	for _, c := range []struct {
		from, to       tensor.Dtype
		fits, tooLarge float64
	}{
		{tensor.Float64, tensor.Float32, math.MaxFloat32, 1e300}, {tensor.Float64, half.BFloat16, 0x1p127, -1e39},
		{tensor.Float32, half.Float16, 65504, 65520}, {tensor.Float32, half.BFloat16, 0x1p127, math.MaxFloat32},
		{half.BFloat16, half.Float16, 0x1p15, -0x1p16},
	} {
		path := filepath.Join(t.TempDir(), "file")
		from, stored := gains(c.from, "a")
		to, loaded := gains(c.to, "a")
		packed(stored).SetFloat(0, -inf)
		packed(stored).SetFloat(1, c.tooLarge)
		require.NoError(t, from.Save(path))
		require.ErrorContains(t, to.Load(path), fmt.Sprintf(`tensor "a.weight": element 1 is %v, which is too large for`, c.tooLarge))
		require.Equal(t, []float64{1, 1}, floats(loaded))

		packed(stored).SetFloat(1, c.fits)
		require.NoError(t, from.Save(path))
		require.NoError(t, to.Load(path))
		require.Equal(t, []float64{-inf, c.fits}, floats(loaded))
	}
}

func TestOnlyWhatIsAskedForIsRead(t *testing.T) {
	const size = 64 << 20
	path := safetensorsOf(t, fmt.Sprintf(`{"__metadata__":{"a":"b"},%s,"large":{"dtype":"U8","shape":[%d],"data_offsets":[8,%d]}}`, twoGains, size, 8+size))
	require.Equal(t, map[string]string{"a": "b"}, get(nn.ReadMetadata(path)), "the file has its header alone")
	require.NoError(t, os.Truncate(path, get(os.Stat(path)).Size()+8+size))
	c, weights := gains(tensor.Float32, "a")
	require.Less(t, allocatedBy(func() {
		require.NoError(t, errorOf(nn.ReadMetadata(path)))
		require.NoError(t, c.Load(path))
	}), size/16)
	require.Equal(t, []float64{0, 0}, floats(weights))
}

func TestARemovedParameterIsNeitherSavedNorDemanded(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	c, biased := nn.Checkpoint{Params: nn.NewParams(tensor.Float32, 1), Solver: nn.NewAdamW(1)}, nn.Checkpoint{Params: nn.NewParams(tensor.Float32, 1)}
	line, other := get(nn.NewLinear(c.Params, "line", 3, 2)), get(nn.NewLinear(biased.Params, "line", 3, 2))
	require.EqualError(t, c.Params.Remove(other.Bias), "nn.Params.Remove: line.bias is not one of these parameters")
	require.NoError(t, c.Params.Remove(line.Bias))
	line.Bias = nil
	require.ErrorContains(t, c.Params.Remove(line.Bias), "the parameter is nil")
	require.Equal(t, []*nn.Param{line.Weight}, c.Params.All())
	require.NoError(t, c.Save(path))
	require.NoError(t, c.Load(path))
	require.ErrorContains(t, biased.Load(path), `it has no tensor "line.bias"`)
}

func TestAParameterThatCannotFitIsAnError(t *testing.T) {
	params := nn.NewParams(tensor.Float32, 1)
	for _, shape := range [][2]int{{1 << 20, 1 << 20}, {1 << 32, 1 << 32}, {math.MaxInt, 2}, {-1, -1}} {
		require.ErrorContains(t, errorOf(nn.NewEmbedding(params, "table", shape[0], shape[1])), fmt.Sprint("table.weight cannot have shape ", shape))
	}
	require.Empty(t, params.All())
}
