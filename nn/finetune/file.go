package finetune

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxRecordBytes is room for some four million tokens.
const maxRecordBytes = 16 << 20

// A dataFile is JSON records, or else one plain text.
type dataFile struct {
	name    string
	records []rawRecord
	text    string
}

type rawRecord struct {
	line int
	data json.RawMessage
}

// errorIn says where the file's ith record is. Records may share a line, as in an array.
func (f *dataFile) errorIn(i int, err error) error {
	line := f.records[i].line
	if f.records[0].line == f.records[len(f.records)-1].line && len(f.records) > 1 {
		return fmt.Errorf("%s: line %d, record %d: %w", f.name, line, i+1, err)
	}
	return fmt.Errorf("%s: line %d: %w", f.name, line, err)
}

func readDataFile(path string) (*dataFile, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	file, err := parseDataFile(path, data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

func parseDataFile(name string, data []byte) (*dataFile, error) {
	extension := strings.ToLower(filepath.Ext(name))
	if slices.Contains([]string{".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".gz", ".zst", ".zip"}, extension) {
		return nil, fmt.Errorf("a %s file cannot be read: convert it to JSON Lines", extension)
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, err
	}
	data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	data = bytes.ReplaceAll(data, []byte("\r"), []byte("\n"))
	if err := checkText(data); err != nil {
		return nil, err
	}
	file := &dataFile{name: name}
	if !slices.Contains([]string{".json", ".jsonl", ".ndjson"}, extension) && !startsAsJSON(data) {
		file.text = strings.Trim(string(data), "\n")
	} else if file.records, err = splitRecords(data); err != nil {
		return nil, err
	}
	if len(file.records) == 0 && strings.TrimSpace(file.text) == "" {
		return nil, errors.New("it is empty")
	}
	return file, nil
}

func checkText(data []byte) error {
	number := 0
	for line := range bytes.Lines(data) {
		number++
		if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return fmt.Errorf("line %d is not text in UTF-8: save the file as UTF-8", number)
		}
	}
	return nil
}

// startsAsJSON reports whether data starts as an object with a key, or as an array of those. Prose does not.
func startsAsJSON(data []byte) bool {
	data = bytes.TrimSpace(bytes.TrimPrefix(bytes.TrimSpace(data), []byte("[")))
	rest, isObject := bytes.CutPrefix(data, []byte("{"))
	return isObject && bytes.HasPrefix(bytes.TrimSpace(rest), []byte(`"`))
}

// splitRecords takes values one after another, or one array of them. A value may take several lines.
func splitRecords(data []byte) (records []rawRecord, err error) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	line, counted := 1, 0
	nextLine := func() int {
		start := len(data) - len(bytes.TrimLeft(data[decoder.InputOffset():], ", \t\n"))
		line, counted = line+bytes.Count(data[counted:start], []byte("\n")), start
		return line
	}
	inArray := bytes.HasPrefix(bytes.TrimSpace(data), []byte("["))
	if inArray {
		if _, err := decoder.Token(); err != nil {
			return nil, err
		}
	}
	for !inArray || decoder.More() {
		record := rawRecord{line: nextLine()}
		err := decoder.Decode(&record.data)
		switch {
		case errors.Is(err, io.EOF) && !inArray:
			return records, nil
		case err != nil:
			return nil, fmt.Errorf("line %d: the record is not valid JSON: %w", record.line, err)
		case len(record.data) > maxRecordBytes:
			return nil, fmt.Errorf("line %d: the record has %d bytes, and the limit is %d", record.line, len(record.data), maxRecordBytes)
		}
		records = append(records, record)
	}
	if _, err := decoder.Token(); err != nil {
		return nil, fmt.Errorf("line %d: the array is not closed", nextLine())
	}
	if len(bytes.TrimSpace(data[decoder.InputOffset():])) > 0 {
		return nil, fmt.Errorf("line %d: more follows the array; JSON Lines has an object on each line, such as {\"messages\": [...]}", nextLine())
	}
	return records, nil
}
