package jinja

import (
	"fmt"
	"slices"
	"strings"
)

type arguments struct {
	positional []Value
	named      []binding
}

// omitted is the value of a parameter that a call leaves out.
var omitted = undefined{"omitted argument"}

func isOmitted(v Value) bool { return is[undefined](v) && v.(undefined) == omitted }

// bind returns the arguments in the order of a function's parameters.
func (a arguments) bind(function string, parameters ...string) []Value {
	if len(a.positional) > len(parameters) {
		fail("%s takes at most %d arguments here, and got %d", function, len(parameters), len(a.positional))
	}
	values := slices.Repeat([]Value{omitted}, len(parameters))
	copy(values, a.positional)
	for _, b := range a.named {
		i := slices.Index(parameters, b.name)
		if i < len(a.positional) {
			fail("%s takes no argument %s here", function, b.name)
		}
		values[i] = b.value
	}
	return values
}

func (r *run) call(v Value, args arguments) Value {
	f, ok := v.(function)
	if !ok {
		fail("cannot call %s", typeName(v))
	}
	return f(r, args)
}

// A builtin is a filter or a method. It gets its subject, and an argument for each parameter.
type builtin struct {
	parameters []string
	run        func(r *run, v Value, a []Value) Value
}

func takes(parameters string, run func(r *run, v Value, a []Value) Value) builtin {
	return builtin{strings.Fields(parameters), run}
}

// call pays for one pass over the subject, the arguments and the result. A builtin that does more pays for that.
func (b builtin) call(r *run, name string, v Value, args arguments) Value {
	values := args.bind(name, b.parameters...)
	for _, value := range values {
		r.weigh(value)
	}
	return r.weigh(b.run(r, r.weigh(v), values))
}

// dictSteps is the price of a new dict, by its memory.
const dictSteps = 16

var globals = map[string]function{
	"range":     rangeOf,
	"dict":      func(r *run, args arguments) Value { return r.newDict(args) },
	"namespace": func(r *run, args arguments) Value { return &namespace{*r.newDict(args)} },
	"raise_exception": func(r *run, args arguments) Value {
		fail("%.1000s", r.text(args.bind("raise_exception", "message")[0]))
		return nil
	},
	"strftime_now": func(r *run, args arguments) Value {
		return r.strftime(as[string](args.bind("strftime_now", "format")[0]))
	},
}

func rangeOf(r *run, args arguments) Value {
	a := args.bind("range", "start", "stop", "step")
	if isOmitted(a[1]) {
		a[0], a[1] = 0, a[0]
	}
	start, stop, step := as[int](a[0]), as[int](a[1]), or(a[2], 1)
	if step == 0 {
		fail("the step of a range is zero")
	}
	count := -as[int](r.operate(r.operate(start, "-", stop), "//", step))
	r.spend(max(0, count))
	numbers := make(List, max(0, count))
	for i := range numbers {
		numbers[i] = start + i*step
	}
	return numbers
}

func (r *run) newDict(args arguments) *Dict {
	d := &Dict{}
	for _, source := range args.positional {
		if other, ok := source.(*Dict); ok {
			source = other.pairs()
		}
		for _, pair := range r.iterate(source) {
			both := r.iterate(pair)
			if len(both) != 2 {
				fail("a dict is made of pairs")
			}
			d.set(r.weigh(both[0]), both[1])
		}
	}
	for _, b := range args.named {
		d.set(b.name, b.value)
	}
	r.spend(dictSteps + 2*len(d.keys))
	return d
}

// timeLayouts gives Go's layout for each directive of strftime.
var timeLayouts = map[string]string{
	"Y": "2006", "y": "06", "m": "01", "-m": "1", "B": "January", "b": "Jan", "d": "02", "-d": "2", "e": "_2", "j": "002",
	"A": "Monday", "a": "Mon", "H": "15", "I": "03", "M": "04", "S": "05", "p": "PM", "F": "2006-01-02", "T": "15:04:05", "%": "%",
}

func (r *run) strftime(format string) string {
	return r.capture(func() {
		for {
			before, after, found := strings.Cut(format, "%")
			r.write(before)
			if !found {
				return
			}
			directive := fmt.Sprintf("%.1s", after)
			if directive == "-" {
				directive = fmt.Sprintf("%.2s", after)
			}
			layout, ok := timeLayouts[directive]
			if !ok {
				fail("the directive %%%s of strftime_now is not supported", directive)
			}
			r.write(r.now.Format(layout))
			format = after[len(directive):]
		}
	})
}
