package jinja

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// A Value is one of Python's: nil, a bool, an int, a float64, a string, a List or a *Dict.
// Templates make the other types of this file.
type Value any

// List is Python's list.
type List []Value

type (
	tuple     []Value
	generator []Value // what filters such as select give: it is true even when empty
	namespace struct{ attributes Dict }
	undefined struct{ name string }
	function  func(*run, arguments) Value
)

// A Dict keeps its keys in the order that they came in. The zero value is empty.
type Dict struct {
	keys   []Value
	values map[Value]Value
}

func hashable(key Value) bool {
	switch key.(type) {
	case nil, bool, int, float64, string:
		return true
	}
	return false
}

// Get returns the value of a key, and whether there is one.
func (d *Dict) Get(key Value) (Value, bool) {
	if !hashable(key) {
		return nil, false
	}
	value, ok := d.values[key]
	return value, ok
}

// Set gives a key a value.
func (d *Dict) Set(key string, value Value) { d.set(key, value) }

func (d *Dict) set(key, value Value) {
	if !hashable(key) {
		fail("%s cannot be a key", typeName(key))
	}
	if d.values == nil {
		d.values = map[Value]Value{}
	}
	if _, ok := d.values[key]; !ok {
		d.keys = append(d.keys, key)
	}
	d.values[key] = value
}

// Update sets every key of another dict.
func (d *Dict) Update(other *Dict) {
	for _, key := range other.keys {
		d.set(key, other.values[key])
	}
}

// Clone returns a shallow copy.
func (d *Dict) Clone() *Dict { return &Dict{slices.Clone(d.keys), maps.Clone(d.values)} }

// DeleteNones removes the keys whose value is nil.
func (d *Dict) DeleteNones() {
	d.keys = slices.DeleteFunc(d.keys, func(key Value) bool { return d.values[key] == nil })
	maps.DeleteFunc(d.values, func(_, value Value) bool { return value == nil })
}

func (d *Dict) pairs() List {
	pairs := make(List, len(d.keys))
	for i, key := range d.keys {
		pairs[i] = tuple{key, d.values[key]}
	}
	return pairs
}

func typeName(v Value) string {
	switch v := v.(type) {
	case nil:
		return "None"
	case bool:
		return "a boolean"
	case int:
		return "an integer"
	case float64:
		return "a float"
	case string:
		return "a string"
	case List, tuple, generator:
		return "a list"
	case *Dict:
		return "a dict"
	case undefined:
		return "the undefined value '" + v.name + "'"
	}
	return "an object"
}

// is reports whether v has the type T.
func is[T any](v Value) bool {
	_, ok := v.(T)
	return ok
}

// as returns v as a T, or fails.
func as[T any](v Value) T {
	t, ok := v.(T)
	if !ok {
		fail("expected %s, and got %s", typeName(t), typeName(v))
	}
	return t
}

// or returns v as a T, or a default if v is None or undefined.
func or[T any](v Value, otherwise T) T {
	if v == nil || is[undefined](v) {
		return otherwise
	}
	return as[T](v)
}

func truth(v Value) bool {
	switch v := v.(type) {
	case nil, undefined:
		return false
	case string:
		return v != ""
	case List:
		return len(v) > 0
	case tuple:
		return len(v) > 0
	case *Dict:
		return len(v.keys) > 0
	}
	x, isNumber := number(v)
	return !isNumber || x != 0
}

func integer(v Value) (int, bool) {
	if b, ok := v.(bool); ok {
		if b {
			return 1, true
		}
		return 0, true
	}
	n, ok := v.(int)
	return n, ok
}

func number(v Value) (float64, bool) {
	if n, ok := integer(v); ok {
		return float64(n), true
	}
	x, ok := v.(float64)
	return x, ok
}

func elements(v Value) ([]Value, bool) {
	switch v := v.(type) {
	case List:
		return v, true
	case tuple:
		return v, true
	case generator:
		return v, true
	}
	return nil, false
}

// iterate returns what a loop over v sees. The caller must not change it.
func (r *run) iterate(v Value) []Value {
	switch v := r.weigh(v).(type) {
	case undefined:
		return nil
	case *Dict:
		return v.keys
	case string:
		r.spend(len(v))
		return listOf(strings.Split(v, ""))
	}
	items, ok := elements(v)
	if !ok {
		fail("cannot loop over %s", typeName(v))
	}
	return items
}

func listOf(texts []string) List {
	list := make(List, len(texts))
	for i, text := range texts {
		list[i] = text
	}
	return list
}

func (r *run) equal(a, b Value) bool {
	r.descend()
	defer r.ascend()
	if x, ok := number(a); ok {
		y, ok := number(b)
		return ok && x == y
	}
	switch a := a.(type) {
	case undefined:
		return is[undefined](b)
	case function:
		return false
	case List:
		return is[List](b) && slices.EqualFunc(a, b.(List), r.equal)
	case tuple:
		return is[tuple](b) && slices.EqualFunc(a, b.(tuple), r.equal)
	case generator:
		return false
	case *Dict:
		return is[*Dict](b) && maps.EqualFunc(a.values, b.(*Dict).values, r.equal)
	}
	return r.weigh(a) == b
}

func (r *run) compare(a, b Value) int {
	r.descend()
	defer r.ascend()
	x, aIsNumber := number(a)
	y, bIsNumber := number(b)
	left, aIsList := elements(a)
	right, bIsList := elements(b)
	switch {
	case aIsNumber && bIsNumber:
		return cmp.Compare(x, y)
	case aIsList && bIsList:
		return slices.CompareFunc(left, right, r.compare)
	case !is[string](a) || !is[string](b):
		fail("cannot order %s and %s", typeName(a), typeName(b))
	}
	return strings.Compare(r.weigh(a).(string), b.(string))
}
