package jinja

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// method returns v's method of that name, or nil. No method changes its value, as in transformers' sandbox.
func method(v Value, name string) function {
	var b builtin
	switch v.(type) {
	case string:
		b = stringMethods[name]
	case *Dict:
		b = dictMethods[name]
	}
	if b.run == nil {
		return nil
	}
	return func(r *run, args arguments) Value { return b.call(r, name, v, args) }
}

var dictMethods = map[string]builtin{
	"items": takes("", func(_ *run, v Value, _ []Value) Value { return v.(*Dict).pairs() }),
	"keys":  takes("", func(_ *run, v Value, _ []Value) Value { return List(v.(*Dict).keys) }),
	"values": takes("", func(_ *run, v Value, _ []Value) Value {
		values := v.(*Dict).pairs()
		for i, pair := range values {
			values[i] = pair.(tuple)[1]
		}
		return values
	}),
	"get": takes("key default", func(_ *run, v Value, a []Value) Value {
		value, ok := v.(*Dict).Get(a[0])
		if ok || isOmitted(a[1]) {
			return value
		}
		return a[1]
	}),
}

// onText is takes for a builtin of strings. As a filter, it takes any value as it prints.
func onText(parameters string, f func(r *run, s string, a []Value) Value) builtin {
	return takes(parameters, func(r *run, v Value, a []Value) Value { return f(r, r.text(v), a) })
}

var stringMethods = map[string]builtin{
	"strip":      stripping(strings.TrimFunc),
	"lstrip":     stripping(strings.TrimLeftFunc),
	"rstrip":     stripping(strings.TrimRightFunc),
	"startswith": matching(strings.HasPrefix),
	"endswith":   matching(strings.HasSuffix),
	"find":       finding(strings.Index),
	"rfind":      finding(strings.LastIndex),
	"split":      onText("sep maxsplit", split),
	"replace":    onText("old new count", replace),
	"upper":      recasing(func(s string) string { return cases.Upper(language.Und).String(s) }),
	"lower":      recasing(lower),
	"title":      recasing(title),
	"capitalize": recasing(capitalize),
	"count":      onText("sub", func(_ *run, s string, a []Value) Value { return strings.Count(s, as[string](a[0])) }),
	"join":       onText("iterable", func(r *run, s string, a []Value) Value { return r.join(r.iterate(a[0]), s) }),
	"splitlines": onText("", func(r *run, s string, _ []Value) Value { return listOf(r.lines(s)) }),
}

func stripping(trim func(string, func(rune) bool) string) builtin {
	return onText("chars", func(r *run, s string, a []Value) Value {
		if a[0] == nil || isOmitted(a[0]) {
			return trim(s, isSpace)
		}
		chars := as[string](a[0])
		return trim(s, func(c rune) bool {
			r.spend(len(chars) / bytesPerStep)
			return strings.ContainsRune(chars, c)
		})
	})
}

func matching(has func(s, part string) bool) builtin {
	return onText("part", func(r *run, s string, a []Value) Value {
		parts, ok := a[0].(tuple)
		if !ok {
			parts = a
		}
		return slices.ContainsFunc(parts, func(part Value) bool { return has(s, as[string](r.weigh(part))) })
	})
}

func finding(index func(s, part string) int) builtin {
	return onText("sub", func(_ *run, s string, a []Value) Value {
		at := index(s, as[string](a[0]))
		if at < 0 {
			return at
		}
		return utf8.RuneCountInString(s[:at])
	})
}

func recasing(change func(string) string) builtin {
	return onText("", func(r *run, s string, _ []Value) Value {
		r.spend(len(s) / 4)
		return change(s)
	})
}

func lower(s string) string { return cases.Lower(language.Und).String(s) }

func capitalize(s string) string {
	first, size := utf8.DecodeRuneInString(s)
	if s == "" {
		return s
	}
	return string(unicode.ToTitle(first)) + lower(s[size:])
}

func title(s string) string {
	return titleAfter(s, func(c rune) bool { return !unicode.In(c, unicode.Lu, unicode.Ll, unicode.Lt) })
}

// titleAfter gives a capital to each character that follows a separator, and lowers the others.
func titleAfter(s string, separates func(rune) bool) string {
	previous := ' '
	return strings.Map(func(c rune) rune {
		starts := separates(previous)
		previous = c
		if starts {
			return unicode.ToTitle(c)
		}
		return unicode.ToLower(c)
	}, s)
}

func split(r *run, s string, a []Value) Value {
	splits := min(or(a[1], -1), len(s))
	if a[0] != nil && !isOmitted(a[0]) {
		separator := as[string](a[0])
		if separator == "" {
			fail("the separator of split is empty")
		}
		r.spend(strings.Count(s, separator))
		if splits < 0 {
			return listOf(strings.Split(s, separator))
		}
		return listOf(strings.SplitN(s, separator, splits+1))
	}
	var words List
	for s = strings.TrimLeftFunc(s, isSpace); s != ""; s = strings.TrimLeftFunc(s, isSpace) {
		r.spend(1)
		end := strings.IndexFunc(s, isSpace)
		if end < 0 || len(words) == splits {
			end = len(s)
		}
		words, s = append(words, s[:end]), s[end:]
	}
	return words
}

func replace(r *run, s string, a []Value) Value {
	old, replacement := r.text(a[0]), r.text(a[1])
	r.reserve(strings.Count(s, old), max(1, len(replacement)))
	return strings.Replace(s, old, replacement, or(a[2], -1))
}

func (r *run) join(items []Value, separator string) string {
	return r.capture(func() {
		for i, item := range items {
			if i > 0 {
				r.write(separator)
			}
			r.write(r.text(item))
		}
	})
}

// lines is Python's str.splitlines.
func (r *run) lines(s string) (lines []string) {
	for s != "" {
		r.spend(1)
		end := strings.IndexAny(s, "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029")
		if end < 0 {
			return append(lines, s)
		}
		_, size := utf8.DecodeRuneInString(s[end:])
		if strings.HasPrefix(s[end:], "\r\n") {
			size = 2
		}
		lines, s = append(lines, s[:end]), s[end+size:]
	}
	return lines
}
