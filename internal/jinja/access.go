package jinja

import "strings"

// attribute is v.name: a method if there is one, and else an item.
func (r *run) attribute(v Value, name string) Value {
	if found := method(v, name); found != nil {
		return found
	}
	return r.item(v, name)
}

// item is v[key]: an item if there is one, and else a method.
func (r *run) item(v, key Value) Value {
	name, _ := r.weigh(key).(string)
	switch v := v.(type) {
	case undefined:
		fail("'%s' is undefined", v.name)
	case *Dict:
		if value, ok := v.Get(key); ok {
			return value
		}
	case *namespace:
		return r.item(&v.attributes, key)
	case *loop:
		return v.attribute(name)
	}
	if index, ok := key.(int); ok {
		if value, ok := r.element(v, index); ok {
			return value
		}
	}
	if found := method(v, name); found != nil {
		return found
	}
	return undefined{name}
}

func (r *run) element(v Value, index int) (Value, bool) {
	if text, ok := v.(string); ok {
		r.weigh(text)
		character, ok := at([]rune(text), index)
		return string(character), ok
	}
	items, _ := elements(v)
	return at(items, index)
}

func at[T any](items []T, index int) (item T, ok bool) {
	if index < 0 {
		index += len(items)
	}
	if index < 0 || index >= len(items) {
		return item, false
	}
	return items[index], true
}

// slice is v[start:stop:step].
func (r *run) slice(v, start, stop, step Value) Value {
	switch v := r.weigh(v).(type) {
	case string:
		return string(sliceOf([]rune(v), start, stop, step))
	case tuple:
		return tuple(sliceOf(v, start, stop, step))
	}
	return List(sliceOf(as[List](v), start, stop, step))
}

func sliceOf[T any](items []T, start, stop, step Value) (part []T) {
	n := len(items)
	stride := max(-n-1, min(or(step, 1), n+1))
	if stride == 0 {
		fail("the step of a slice is zero")
	}
	lowest, highest := 0, n
	from, to := lowest, highest
	if stride < 0 {
		lowest, highest = -1, n-1
		from, to = highest, lowest
	}
	bound := func(v Value, otherwise int) int {
		if v == nil {
			return otherwise
		}
		i := as[int](v)
		if i < 0 {
			i += n
		}
		return max(lowest, min(i, highest))
	}
	from, to = bound(start, from), bound(stop, to)
	for i := from; (stride > 0 && i < to) || (stride < 0 && i > to); i += stride {
		part = append(part, items[i])
	}
	return part
}

// path follows an attribute as filters name it: an index, or keys with dots between them.
func (r *run) path(v, attribute Value) Value {
	if attribute == nil || isOmitted(attribute) {
		return v
	}
	dotted, ok := attribute.(string)
	if !ok {
		return r.item(v, attribute)
	}
	for key := range strings.SplitSeq(dotted, ".") {
		if key != "" && strings.Trim(key, "0123456789") == "" {
			v = r.item(v, parseNumber(key))
		} else {
			v = r.item(v, key)
		}
	}
	return v
}

// loop is the variable of that name.
type loop struct {
	items []Value
	index int
}

func (l *loop) attribute(name string) Value {
	left := len(l.items) - 1 - l.index
	switch {
	case name == "index":
		return l.index + 1
	case name == "index0":
		return l.index
	case name == "revindex":
		return left + 1
	case name == "revindex0":
		return left
	case name == "first":
		return l.index == 0
	case name == "last":
		return left == 0
	case name == "length":
		return len(l.items)
	case name == "previtem" && l.index > 0:
		return l.items[l.index-1]
	case name == "nextitem" && left > 0:
		return l.items[l.index+1]
	case name == "depth" || name == "depth0":
		fail("loop.%s is not supported", name)
	}
	return undefined{"loop." + name}
}
