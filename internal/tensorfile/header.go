package tensorfile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/bits"
	"slices"
	"unicode/utf8"
)

const (
	prefix        = 8 // bytes, which hold the header's size
	largestHeader = 100_000_000
	metadataKey   = "__metadata__"
)

// elementBits has the format's types. The library that writes our files refuses a header
// with any of the newer ones, and reads none without its data, so headers are parsed here.
var elementBits = map[string]uint64{
	"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
	"BOOL": 8, "U8": 8, "I8": 8, "F8_E5M2": 8, "F8_E4M3": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8,
	"I16": 16, "U16": 16, "F16": 16, "BF16": 16,
	"I32": 32, "U32": 32, "F32": 32,
	"I64": 64, "U64": 64, "F64": 64, "C64": 64,
}

// header is the start of a file, which describes the rest.
type header struct {
	Metadata  map[string]string
	tensors   map[string]entry
	dataStart int64
}

type entry struct {
	Dtype   string   `json:"dtype"`
	Shape   []uint64 `json:"shape"`
	Offsets []uint64 `json:"data_offsets"` // where it begins and ends in the data
}

// readHeader reads no further than the header's end.
func readHeader(r io.Reader) (h header, err error) {
	start, err := io.ReadAll(io.LimitReader(r, prefix))
	if err != nil {
		return h, err
	}
	if len(start) < prefix {
		return h, fmt.Errorf("it is cut short: it has %d bytes", len(start))
	}
	size := binary.LittleEndian.Uint64(start)
	if size > largestHeader {
		return h, otherFormat(start, r)
	}
	text, err := io.ReadAll(io.LimitReader(r, int64(size)))
	if err != nil {
		return h, err
	}
	if len(text) < int(size) {
		return h, fmt.Errorf("it is cut short, within its header of %d bytes", size)
	}
	if h, err = parseHeader(text); err != nil {
		return h, fmt.Errorf("its header is damaged: %w", err)
	}
	return h, nil
}

// otherFormat names the files that lie beside a model's weights, and are easily given in their place.
func otherFormat(start []byte, rest io.Reader) error {
	more, _ := io.ReadAll(io.LimitReader(rest, 1<<16)) // it only improves the message
	text := slices.Concat(start, more)
	cause := fmt.Sprintf("its header claims %d bytes", binary.LittleEndian.Uint64(start))
	switch {
	case bytes.HasPrefix(text, []byte("PK\x03\x04")):
		cause = "it is a zip archive, such as torch.save writes"
	case bytes.HasPrefix(text, []byte("GGUF")):
		cause = "it is a GGUF file"
	case bytes.HasPrefix(text, []byte("version https://git-lfs")):
		cause = "it is a Git LFS pointer; fetch the file itself with git lfs pull"
	case bytes.Contains(text, []byte(`"weight_map"`)):
		cause = "it is a shard index, which only lists the files that hold a model's tensors; give one of those"
	}
	return fmt.Errorf("it is not in the safetensors format: %s", cause)
}

func parseHeader(text []byte) (header, error) {
	h := header{tensors: map[string]entry{}, dataStart: int64(prefix + len(text))}
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil {
		return h, err
	}
	if fields == nil || !utf8.Valid(text) {
		return h, errors.New("it is not a JSON object in UTF-8")
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if name == metadataKey {
			if err := json.Unmarshal(fields[name], &h.Metadata); err != nil {
				return h, fmt.Errorf("%s: %w", metadataKey, err)
			}
			continue
		}
		var e entry
		err := json.Unmarshal(fields[name], &e)
		if err == nil {
			err = e.check()
		}
		if err != nil {
			return h, fmt.Errorf("tensor %q: %w", name, err)
		}
		h.tensors[name] = e
	}
	return h, nil
}

func (e entry) check() error {
	if e.Dtype == "" || e.Shape == nil || len(e.Offsets) != 2 || e.Offsets[0] > e.Offsets[1] {
		return errors.New("want a dtype, a shape, and two data_offsets in order")
	}
	size, known := elementBits[e.Dtype]
	if !known { // the format gains types, and only asking for such a tensor is an error
		return nil
	}
	for _, d := range e.Shape {
		var carry uint64
		carry, size = bits.Mul64(size, d)
		if carry != 0 {
			return fmt.Errorf("multiplication overflow in the size of shape %v", e.Shape)
		}
	}
	if span := e.Offsets[1] - e.Offsets[0]; size%8 != 0 || size/8 != span {
		return fmt.Errorf("%s %v does not fill its %d bytes exactly", e.Dtype, e.Shape, span)
	}
	return nil
}

// checkData confirms that the tensors fill the rest of a file, with no gap and no overlap.
func (h header) checkData(fileSize int64) error {
	size, filled := uint64(max(fileSize-h.dataStart, 0)), uint64(0)
	for _, name := range slices.SortedFunc(maps.Keys(h.tensors), func(a, b string) int {
		return cmp.Or(slices.Compare(h.tensors[a].Offsets, h.tensors[b].Offsets), cmp.Compare(a, b))
	}) {
		begin, end := h.tensors[name].Offsets[0], h.tensors[name].Offsets[1]
		if end > size {
			return fmt.Errorf("it is cut short: tensor %q ends at byte %d of the data, which has %d", name, end, size)
		}
		if begin != filled {
			return fmt.Errorf("it is damaged: tensor %q begins at byte %d of the data; want %d", name, begin, filled)
		}
		filled = end
	}
	if filled != size {
		return fmt.Errorf("it is damaged: %d bytes follow the last tensor", size-filled)
	}
	return nil
}
