package jinja

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
)

// FromJSON reads a value as Python's json.loads does: keys keep their order, and 1 differs from 1.0.
func FromJSON(data []byte) (Value, error) {
	if !json.Valid(data) {
		return nil, errors.New("it is not JSON")
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decode(decoder, 1)
}

func decode(decoder *json.Decoder, depth int) (Value, error) {
	token, err := decoder.Token()
	if err != nil {
		return nil, err
	}
	if digits, ok := token.(json.Number); ok {
		if strings.ContainsAny(string(digits), ".eE") {
			return digits.Float64()
		}
		return strconv.Atoi(string(digits))
	}
	opening, ok := token.(json.Delim)
	if !ok {
		return token, nil
	}
	if depth > MaxDepth {
		return nil, fmt.Errorf("it nests more than %d deep", MaxDepth)
	}
	var items List
	for decoder.More() {
		item, err := decode(decoder, depth+1)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	if _, err := decoder.Token(); err != nil || opening == '[' {
		return items, err
	}
	d := &Dict{}
	for pair := range slices.Chunk(items, 2) {
		d.set(pair[0], pair[1])
	}
	return d, nil
}

// jsonWriter is Python's json.dumps, which transformers puts in the place of Jinja's tojson.
type jsonWriter struct {
	*run
	ascii, sorted bool
	indented      bool
	margin        string // for each level
	comma, colon  string
}

func toJSON(r *run, v Value, a []Value) Value {
	w := jsonWriter{run: r, ascii: truth(a[0]), sorted: truth(a[3]), comma: ", ", colon: ": "}
	if a[1] != nil && !isOmitted(a[1]) {
		w.indented, w.comma = true, ","
		if width, ok := a[1].(int); ok {
			a[1] = r.repeat(" ", max(0, width))
		}
		w.margin = as[string](a[1])
	}
	if truth(a[2]) {
		w.comma, w.colon = as[string](r.item(a[2], 0)), as[string](r.item(a[2], 1))
	}
	return r.capture(func() { w.value(v, 0) })
}

var jsonWords = strings.NewReplacer("None", "null", "True", "true", "False", "false", "nan", "NaN", "inf", "Infinity")

func (w jsonWriter) value(v Value, level int) {
	w.descend()
	defer w.ascend()
	switch v := v.(type) {
	case nil, bool, int, float64:
		w.write(jsonWords.Replace(w.text(v)))
	case string:
		w.writeQuoted(v, '"', w.escape)
	case List, tuple:
		w.each("[", w.iterate(v), "]", level, func(item Value) { w.value(item, level+1) })
	case *Dict:
		keys := v.keys
		if w.sorted {
			keys = slices.SortedFunc(slices.Values(keys), w.compare)
		}
		w.each("{", keys, "}", level, func(key Value) {
			name, ok := key.(string)
			if !ok {
				name = jsonWords.Replace(w.text(key))
			}
			w.writeQuoted(name, '"', w.escape)
			w.write(w.colon)
			w.value(v.values[key], level+1)
		})
	default:
		fail("cannot write %s as JSON", typeName(v))
	}
}

func (w jsonWriter) each(opening string, items []Value, closing string, level int, write func(Value)) {
	w.write(opening)
	for i, item := range items {
		if i > 0 {
			w.write(w.comma)
		}
		w.newLine(level + 1)
		write(item)
	}
	if len(items) > 0 {
		w.newLine(level)
	}
	w.write(closing)
}

func (w jsonWriter) newLine(level int) {
	if w.indented {
		w.write("\n" + w.repeat(w.margin, level).(string))
	}
}

func (w jsonWriter) escape(c rune) string {
	switch {
	case c == '\b':
		return `\b`
	case c == '\f':
		return `\f`
	case c >= ' ' && (c <= '~' || !w.ascii):
		return ""
	case c <= 0xffff:
		return fmt.Sprintf(`\u%04x`, c)
	}
	high, low := utf16.EncodeRune(c)
	return fmt.Sprintf(`\u%04x\u%04x`, high, low)
}
