package jinja

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

func (r *run) filter(name string, v Value, args arguments) Value {
	switch name {
	case "select", "reject", "selectattr", "rejectattr":
		return r.choose(name, v, args)
	case "map":
		return r.mapItems(v, args)
	case "format":
		return r.interpolate(r.text(v), args.positional)
	case "length", "count": // no pass over a list, since loops ask again and again
		return r.length(v)
	}
	b, ok := filters[name]
	if !ok {
		fail("the filter %.40s is not supported", name)
	}
	return b.call(r, name, v, args)
}

var filters = map[string]builtin{
	"trim":       stringMethods["strip"],
	"upper":      stringMethods["upper"],
	"lower":      stringMethods["lower"],
	"capitalize": stringMethods["capitalize"],
	"replace":    stringMethods["replace"],
	"title": recasing(func(s string) string {
		return titleAfter(s, func(c rune) bool { return isSpace(c) || strings.ContainsRune("-({[<", c) })
	}),
	"string":   onText("", func(_ *run, s string, _ []Value) Value { return s }),
	"safe":     onText("", func(_ *run, s string, _ []Value) Value { return s }),
	"indent":   onText("width first blank", indent),
	"tojson":   takes("ensure_ascii indent separators sort_keys", toJSON),
	"default":  takes("default_value boolean", withDefault),
	"d":        takes("default_value boolean", withDefault),
	"int":      takes("default", toInteger),
	"float":    takes("default", toFloat),
	"list":     takes("", func(r *run, v Value, _ []Value) Value { return List(r.iterate(v)) }),
	"first":    takes("", func(r *run, v Value, _ []Value) Value { return r.item(List(r.iterate(v)), 0) }),
	"last":     takes("", func(r *run, v Value, _ []Value) Value { return r.item(List(r.iterate(v)), -1) }),
	"items":    takes("", func(_ *run, v Value, _ []Value) Value { return generator(or(v, &Dict{}).pairs()) }),
	"reverse":  takes("", reverse),
	"join":     takes("d attribute", joinItems),
	"sort":     takes("reverse case_sensitive attribute", sortItems),
	"dictsort": takes("case_sensitive by reverse", sortPairs),
	"unique":   takes("case_sensitive attribute", unique),
	"min":      takes("case_sensitive attribute", extreme(false)),
	"max":      takes("case_sensitive attribute", extreme(true)),
}

func (r *run) length(v Value) int {
	if items, ok := elements(v); ok {
		return len(items)
	}
	if text, ok := v.(string); ok {
		r.weigh(text)
		return utf8.RuneCountInString(text)
	}
	return len(r.iterate(v))
}

func indent(r *run, s string, a []Value) Value {
	margin, ok := a[0].(string)
	if !ok {
		margin = r.repeat(" ", max(0, or(a[0], 4))).(string)
	}
	return r.capture(func() {
		for i, line := range r.lines(s + "\n") {
			if i > 0 {
				r.write("\n")
			}
			if (i == 0 && truth(a[1])) || (i > 0 && (line != "" || truth(a[2]))) {
				r.write(margin)
			}
			r.write(line)
		}
	})
}

func withDefault(_ *run, v Value, a []Value) Value {
	if !is[undefined](v) && (truth(v) || !truth(a[1])) {
		return v
	}
	if isOmitted(a[0]) {
		return ""
	}
	return a[0]
}

// asNumber also reads a string.
func asNumber(v Value) (float64, bool) {
	if text, ok := v.(string); ok {
		x, err := strconv.ParseFloat(strings.TrimFunc(text, isSpace), 64)
		return x, err == nil
	}
	return number(v)
}

func toFloat(_ *run, v Value, a []Value) Value {
	if x, ok := asNumber(v); ok {
		return x
	}
	if isOmitted(a[0]) {
		return 0.0
	}
	return a[0]
}

func toInteger(_ *run, v Value, a []Value) Value {
	if x, ok := asNumber(v); ok && !math.IsNaN(x) {
		return arithmetic(math.Trunc(x), "+", 0, true)
	}
	if isOmitted(a[0]) {
		return 0
	}
	return a[0]
}

func reverse(r *run, v Value, _ []Value) Value {
	if is[string](v) {
		return r.slice(v, nil, nil, -1)
	}
	return generator(sliceOf(r.iterate(v), nil, nil, -1))
}

func joinItems(r *run, v Value, a []Value) Value {
	items := slices.Clone(r.iterate(v))
	for i, item := range items {
		items[i] = r.path(item, a[1])
	}
	return r.join(items, r.text(a[0]))
}

// sortKey is what an item is ordered by. Strings lose their case unless that is asked for.
func (r *run) sortKey(item, attribute, caseSensitive Value) Value {
	key := r.weigh(r.path(item, attribute))
	if text, ok := key.(string); ok && !truth(caseSensitive) {
		return strings.ToLower(text)
	}
	return key
}

func sortItems(r *run, v Value, a []Value) Value {
	items := List(slices.Clone(r.iterate(v)))
	slices.SortStableFunc(items, func(x, y Value) int {
		if truth(a[0]) {
			x, y = y, x
		}
		return r.compare(r.sortKey(x, a[2], a[1]), r.sortKey(y, a[2], a[1]))
	})
	return items
}

func sortPairs(r *run, v Value, a []Value) Value {
	by := slices.Index([]string{"key", "value"}, or(a[1], "key"))
	if by < 0 {
		fail("dictsort sorts by key or by value")
	}
	return sortItems(r, as[*Dict](v).pairs(), []Value{a[2], a[0], by})
}

func extreme(largest bool) func(*run, Value, []Value) Value {
	return func(r *run, v Value, a []Value) Value {
		return r.item(sortItems(r, v, []Value{largest, a[0], a[1]}), 0)
	}
}

func unique(r *run, v Value, a []Value) Value {
	var kept generator
	var seen Dict
	for _, item := range r.iterate(v) {
		seen.set(r.sortKey(item, a[1], a[0]), nil)
		if len(seen.keys) > len(kept) {
			kept = append(kept, item)
		}
	}
	return kept
}

// choose is select, reject, selectattr and rejectattr.
func (r *run) choose(name string, v Value, args arguments) (chosen generator) {
	var attribute Value
	if strings.HasSuffix(name, "attr") {
		attribute, args = args.shift(name)
	}
	passes := truth
	if len(args.positional) > 0 {
		test, rest := args.shift(name)
		passes = func(v Value) bool { return r.test(as[string](test), v, rest) }
	}
	if !truth(v) {
		return nil
	}
	for _, item := range r.iterate(v) {
		if passes(r.path(item, attribute)) == strings.HasPrefix(name, "select") {
			chosen = append(chosen, item)
		}
	}
	return chosen
}

func (r *run) mapItems(v Value, args arguments) (mapped generator) {
	r.descend() // its filter may be map
	defer r.ascend()
	change := func(item Value) Value {
		a := args.bind("map", "attribute", "default")
		value := r.path(item, a[0])
		if is[undefined](value) && !isOmitted(a[1]) {
			return a[1]
		}
		return value
	}
	if len(args.positional) > 0 {
		filter, rest := args.shift("map")
		change = func(item Value) Value { return r.filter(as[string](filter), item, rest) }
	}
	if !truth(v) {
		return nil
	}
	for _, item := range r.iterate(v) {
		mapped = append(mapped, change(item))
	}
	return mapped
}

// shift splits off the first argument.
func (a arguments) shift(function string) (Value, arguments) {
	if len(a.positional) == 0 {
		fail("%s needs an argument", function)
	}
	return a.positional[0], arguments{a.positional[1:], a.named}
}
