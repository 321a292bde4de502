// Package jinja renders chat templates: the Jinja language as transformers sets it up, with Python's
// values, printing and JSON. What it lacks is an error.
//
// A template comes with a downloaded model, so it is not trusted. It has no way to reach a file, and every
// step, byte and level of nesting counts against a limit. The Jinja libraries for Go that were tried have
// no such limits, and print tools and arguments otherwise than Python does.
//
// Parsing turns a template into closures. Inside the package an error is a panic of type failure.
package jinja

import (
	"fmt"
	"strings"
	"time"
)

// Limits. The longest templates in use have some 25 kB, and take about a hundred steps a message.
const (
	MaxSourceBytes = 1 << 20
	MaxTextBytes   = 64 << 20 // of the output, and of any string
	MaxSteps       = 1 << 24  // an operation, an element or bytesPerStep bytes
	MaxDepth       = 200      // of the source, of macro calls and of values

	bytesPerStep = 32
)

// A Template is safe for concurrent use.
type Template struct{ body statement }

// A Span is the bytes [From, To) of the output.
type Span struct{ From, To int }

// Output is a rendered template.
type Output struct {
	Text string
	// Generated holds the generation blocks. It is nil if any lay in a macro or a set, whose text may move.
	Generated []Span
}

// Parse compiles a template.
func Parse(source string) (_ *Template, err error) {
	if len(source) > MaxSourceBytes {
		return nil, fmt.Errorf("the template has %d bytes, and the limit is %d", len(source), MaxSourceBytes)
	}
	p := &parser{}
	defer catch(&err, &p.line)
	p.tokens = lex(source, &p.line)
	body, _ := p.block()
	return &Template{body}, nil
}

// Render runs the template. It changes none of the variables. now is the time that strftime_now gives.
func (t *Template) Render(variables map[string]Value, now time.Time) (_ Output, err error) {
	output := &strings.Builder{}
	r := &run{variables: variables, now: now, scope: &scope{}, out: output, output: output}
	defer catch(&err, &r.line)
	t.body(r)
	if r.movable {
		r.generated = nil
	}
	return Output{output.String(), r.generated}, nil
}

type failure string

func fail(format string, args ...any) { panic(failure(fmt.Sprintf(format, args...))) }

func catch(err *error, line *int) {
	switch cause := recover().(type) {
	case nil:
	case failure:
		*err = fmt.Errorf("line %d: %s", *line, string(cause))
	default:
		panic(cause)
	}
}

// A run is the state of one rendering.
type run struct {
	variables   map[string]Value
	now         time.Time
	scope       *scope
	out, output *strings.Builder // where text goes now, and the whole output
	generated   []Span
	movable     bool
	line        int
	steps       int
	depth       int
}

// A scope holds the variables of a macro call or of one turn of a loop.
type scope struct {
	parent   *scope
	bindings []binding
}

type binding struct {
	name  string
	value Value
}

func (r *run) set(name string, value Value) {
	r.spend(len(r.scope.bindings) / 8)
	for i, b := range r.scope.bindings {
		if b.name == name {
			r.scope.bindings[i].value = value
			return
		}
	}
	r.scope.bindings = append(r.scope.bindings, binding{name, value})
}

func (r *run) lookUp(name string) Value {
	for s := r.scope; s != nil; s = s.parent {
		r.spend(len(s.bindings) / 8)
		for _, b := range s.bindings {
			if b.name == name {
				return b.value
			}
		}
	}
	if value, ok := r.variables[name]; ok {
		return value
	}
	if value, ok := globals[name]; ok {
		return value
	}
	return undefined{name}
}

// within runs f in a new scope.
func (r *run) within(parent *scope, f func()) {
	outer := r.scope
	r.scope = &scope{parent: parent}
	f()
	r.scope = outer
}

func (r *run) spend(steps int) {
	if steps > MaxSteps-r.steps {
		fail("the template takes more than %d steps", MaxSteps)
	}
	r.steps += steps
}

// reserve is called before count times size bytes of text are made.
func (r *run) reserve(count, size int) {
	if size > 0 && count > MaxTextBytes/size {
		fail("the template makes a text of more than %d bytes", MaxTextBytes)
	}
	r.spend(1 + count*size/bytesPerStep)
}

// weigh pays for one pass over a value.
func (r *run) weigh(v Value) Value {
	switch v := v.(type) {
	case string:
		r.reserve(len(v), 1)
	case *Dict:
		r.spend(len(v.keys))
	default:
		items, _ := elements(v)
		r.spend(1 + len(items))
	}
	return v
}

func (r *run) descend() {
	r.spend(1)
	if r.depth++; r.depth > MaxDepth {
		fail("calls or values nest more than %d deep", MaxDepth)
	}
}

func (r *run) ascend() { r.depth-- }

func (r *run) write(text string) {
	r.reserve(len(text), 1)
	if r.out.Len()+len(text) > MaxTextBytes {
		fail("the template makes a text of more than %d bytes", MaxTextBytes)
	}
	r.out.WriteString(text)
}

// capture returns what f writes.
func (r *run) capture(f func()) string {
	outer, inner := r.out, &strings.Builder{}
	r.out = inner
	f()
	r.out = outer
	return inner.String()
}
