package jinja

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// text is Python's str.
func (r *run) text(v Value) string {
	switch v := v.(type) {
	case string:
		return v
	case undefined:
		return ""
	}
	return r.capture(func() { r.represent(v) })
}

// represent writes Python's repr.
func (r *run) represent(v Value) {
	r.descend()
	defer r.ascend()
	switch v := v.(type) {
	case nil:
		r.write("None")
	case bool:
		r.write(capitalize(strconv.FormatBool(v)))
	case int:
		r.write(strconv.Itoa(v))
	case float64:
		r.write(formatFloat(v))
	case string:
		r.quote(v)
	case undefined:
		r.write("Undefined")
	case List:
		r.writeEach("[", v, "]", r.represent)
	case tuple:
		if len(v) == 1 {
			r.writeEach("(", v, ",)", r.represent)
		} else {
			r.writeEach("(", v, ")", r.represent)
		}
	case *Dict:
		r.writeEach("{", v.keys, "}", func(key Value) {
			r.represent(key)
			r.write(": ")
			r.represent(v.values[key])
		})
	default:
		fail("cannot print %s: Python would print its address", typeName(v))
	}
}

func (r *run) writeEach(opening string, items []Value, closing string, write func(Value)) {
	r.write(opening)
	for i, item := range items {
		if i > 0 {
			r.write(", ")
		}
		write(item)
	}
	r.write(closing)
}

func formatFloat(x float64) string {
	size := math.Abs(x)
	switch {
	case math.IsNaN(x) || math.IsInf(x, 0):
		return strings.ToLower(strings.TrimPrefix(fmt.Sprint(x), "+"))
	case size >= 1e16 || (size < 1e-4 && size != 0):
		return strconv.FormatFloat(x, 'e', -1, 64)
	case x == math.Trunc(x):
		return strconv.FormatFloat(x, 'f', 1, 64)
	}
	return strconv.FormatFloat(x, 'f', -1, 64)
}

func (r *run) quote(s string) {
	mark := '\''
	if strings.Contains(s, "'") && !strings.Contains(s, `"`) {
		mark = '"'
	}
	r.writeQuoted(s, mark, func(c rune) string {
		switch {
		case unicode.IsPrint(c):
			return ""
		case c <= 0xff:
			return fmt.Sprintf(`\x%02x`, c)
		case c <= 0xffff:
			return fmt.Sprintf(`\u%04x`, c)
		}
		return fmt.Sprintf(`\U%08x`, c)
	})
}

// writeQuoted writes a string between marks, with the escapes that Python and JSON share.
// escape spells any other character that needs it.
func (r *run) writeQuoted(s string, mark rune, escape func(rune) string) {
	r.write(string(mark))
	done := 0
	for i, c := range s {
		var spelled string
		switch c {
		case mark, '\\':
			spelled = `\` + string(c)
		case '\n':
			spelled = `\n`
		case '\r':
			spelled = `\r`
		case '\t':
			spelled = `\t`
		default:
			spelled = escape(c)
		}
		if spelled != "" {
			_, size := utf8.DecodeRuneInString(s[i:])
			r.write(s[done:i])
			r.write(spelled)
			done = i + size
		}
	}
	r.write(s[done:])
	r.write(string(mark))
}
