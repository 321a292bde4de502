package tokenizer

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on what is read. Gemma 3's tokenizer, the largest in use, has 33 MB and 262,145 ids.
const (
	maxTokenizerBytes = 256 << 20
	maxSettingsBytes  = 16 << 20
	maxID             = 1<<22 - 1
	maxSteps          = 32   // in each part of the pipeline, and levels of sequences
	maxStringBytes    = 4096 // of a pattern or an added token
	maxGrowth         = 64   // how many times longer the normalizer may make a text
)

// tokenizerFile is tokenizer.json. Its truncation and padding are left out, as transformers leaves them out.
type tokenizerFile struct {
	AddedTokens   []*addedToken `json:"added_tokens"`
	Normalizer    *step         `json:"normalizer"`
	PreTokenizer  *step         `json:"pre_tokenizer"`
	Model         modelFile     `json:"model"`
	PostProcessor *step         `json:"post_processor"`
	Decoder       *step         `json:"decoder"`
}

// A step is one normalizer, pre-tokenizer, post-processor or decoder. Its type says which fields count.
type step struct {
	Type string `json:"type"`

	// Sequence
	Normalizers   []*step `json:"normalizers"`
	PreTokenizers []*step `json:"pretokenizers"`
	Processors    []*step `json:"processors"`
	Decoders      []*step `json:"decoders"`

	// Prepend, Replace, Split and Strip
	Prepend  string      `json:"prepend"`
	Pattern  patternFile `json:"pattern"`
	Content  string      `json:"content"`
	Behavior string      `json:"behavior"`
	Invert   bool        `json:"invert"`
	Start    int         `json:"start"`
	Stop     int         `json:"stop"`

	// ByteLevel, Metaspace and Digits
	AddPrefixSpace   *bool  `json:"add_prefix_space"`
	UseRegex         *bool  `json:"use_regex"`
	Replacement      string `json:"replacement"`
	PrependScheme    string `json:"prepend_scheme"`
	Split            *bool  `json:"split"`
	IndividualDigits bool   `json:"individual_digits"`

	// TemplateProcessing
	Single []struct {
		SpecialToken *struct{ ID string }
	} `json:"single"`
	SpecialTokens map[string]struct{ IDs []int } `json:"special_tokens"`
}

// flatten returns the steps that s stands for, with sequences opened.
func (s *step) flatten() ([]*step, error) { return s.appendTo(nil, 0) }

func (s *step) appendTo(steps []*step, depth int) (_ []*step, err error) {
	switch {
	case s == nil:
		return steps, nil
	case depth > maxSteps || len(steps) >= maxSteps:
		return nil, fmt.Errorf("more than %d steps or levels of sequences", maxSteps)
	case s.Type != "Sequence":
		return append(steps, s), nil
	}
	for _, inner := range slices.Concat(s.Normalizers, s.PreTokenizers, s.Processors, s.Decoders) {
		if steps, err = inner.appendTo(steps, depth+1); err != nil {
			return nil, err
		}
	}
	return steps, nil
}

// onByDefault reads a setting that is true where a file leaves it out.
func onByDefault(setting *bool) bool { return setting == nil || *setting }

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), errors.ErrUnsupported)
}

// readFile returns a file of at most limit bytes as UTF-8, without a byte-order mark.
func readFile(path string, limit int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() > limit {
		return nil, fmt.Errorf("%s has %d bytes, and the limit is %d", path, info.Size(), limit)
	}
	return io.ReadAll(transform.NewReader(io.LimitReader(file, limit), unicode.BOMOverride(transform.Nop)))
}
