package jinja

import (
	"slices"
	"strings"
)

// A statement writes output or sets variables, and says how its loop goes on.
type statement func(*run) flow

type flow int

const (
	proceed flow = iota
	breakLoop
	continueLoop
)

// block parses statements up to one of the given tags, whose name it reads and returns. With none it parses to the end.
func (p *parser) block(ends ...string) (_ statement, end string) {
	defer p.ascendTo(p.depth)
	p.descend()
	var statements []statement
	var lines []int
	for end == "" && p.tokens[0].kind != endOfSource {
		t := p.next()
		switch {
		case t.kind == textToken:
			statements = append(statements, writing(constant(t.text)))
		case t.text == "{{":
			statements = append(statements, writing(p.tuple(p.expression)))
			p.expect("}}")
		case slices.ContainsFunc(ends, func(end string) bool { return p.sees(end) }):
			end = p.name()
		default:
			statements = append(statements, p.statement())
			p.expect("%}")
		}
		lines = append(lines, t.line)
	}
	if end == "" && len(ends) > 0 {
		fail("the template ends before %s", strings.Join(ends, " or "))
	}
	return func(r *run) flow {
		r.spend(1)
		for i, s := range statements {
			r.line = lines[i]
			r.spend(1)
			if f := s(r); f != proceed {
				return f
			}
		}
		return proceed
	}, end
}

// body parses the end of a tag, and the block that it opens.
func (p *parser) body(ends ...string) (statement, string) {
	p.expect("%}")
	return p.block(ends...)
}

// enclosed is body for a block that break and continue cannot leave.
func (p *parser) enclosed(end string) statement {
	outer := p.inLoop
	p.inLoop = false
	body, _ := p.body(end)
	p.inLoop = outer
	return body
}

func writing(e expression) statement {
	return func(r *run) flow {
		r.write(r.text(e(r)))
		return proceed
	}
}

func (p *parser) statement() statement {
	name := p.name()
	switch {
	case name == "if":
		return p.ifStatement()
	case name == "for":
		return p.forStatement()
	case name == "set":
		return p.setStatement()
	case name == "macro":
		return p.macroStatement()
	case name == "generation":
		return p.generationStatement()
	case name == "break" && p.inLoop:
		return func(*run) flow { return breakLoop }
	case name == "continue" && p.inLoop:
		return func(*run) flow { return continueLoop }
	}
	fail("the tag %.40s is out of place or not supported", name)
	return nil
}

func (p *parser) ifStatement() statement {
	var conditions []expression
	var bodies []statement
	for tag := "elif"; tag != "endif"; {
		condition, ends := constant(true), []string{"endif"}
		if tag == "elif" {
			condition, ends = p.tuple(p.disjunction), []string{"elif", "else", "endif"}
		}
		var body statement
		body, tag = p.body(ends...)
		conditions, bodies = append(conditions, condition), append(bodies, body)
	}
	return func(r *run) flow {
		for i, condition := range conditions {
			if truth(condition(r)) {
				return bodies[i](r)
			}
		}
		return proceed
	}
}

// target parses one name or several, and returns what assigns to them.
func (p *parser) target() func(*run, Value) {
	bracketed := p.accept("(")
	names := []string{p.name()}
	for p.accept(",") {
		names = append(names, p.name())
	}
	if bracketed {
		p.expect(")")
	}
	if len(names) == 1 {
		return func(r *run, v Value) { r.set(names[0], v) }
	}
	return func(r *run, v Value) {
		items := r.iterate(v)
		if len(items) != len(names) {
			fail("cannot unpack %d values into %d names", len(items), len(names))
		}
		for i, name := range names {
			r.set(name, items[i])
		}
	}
}

func (p *parser) forStatement() statement {
	assign := p.target()
	p.expect("in")
	source := p.tuple(p.disjunction)
	var keep expression
	if p.accept("if") {
		keep = p.expression()
	}
	outer := p.inLoop
	p.inLoop = true
	body, end := p.body("else", "endfor")
	p.inLoop = outer
	otherwise := func(*run) flow { return proceed }
	if end == "else" {
		otherwise, _ = p.body("endfor")
	}
	return func(r *run) (f flow) {
		items := r.iterate(source(r))
		if keep != nil {
			items = slices.DeleteFunc(slices.Clone(items), func(item Value) (drop bool) {
				r.within(r.scope, func() {
					assign(r, item)
					drop = !truth(keep(r))
				})
				return drop
			})
		}
		if len(items) == 0 {
			r.within(r.scope, func() { f = otherwise(r) })
			return f
		}
		state := &loop{items: items}
		for ; state.index < len(items) && f != breakLoop; state.index++ {
			r.within(r.scope, func() {
				assign(r, items[state.index])
				r.set("loop", state)
				f = body(r)
			})
		}
		state.index-- // for a template that has kept the variable
		return proceed
	}
}

func (p *parser) setStatement() statement {
	var assign func(*run, Value)
	if p.tokens[0].kind == nameToken && p.tokens[1].text == "." {
		name := p.name()
		p.expect(".")
		attribute := p.name()
		assign = func(r *run, v Value) {
			ns, ok := r.lookUp(name).(*namespace)
			if !ok {
				fail("cannot set %s.%s: it is not a namespace", name, attribute)
			}
			ns.attributes.set(attribute, v)
		}
	} else {
		assign = p.target()
	}
	var value expression
	if p.accept("=") {
		value = p.tuple(p.expression)
	} else {
		var body statement
		value = p.filters(func(r *run) Value {
			return r.capture(func() { r.within(r.scope, func() { body(r) }) })
		})
		body = p.enclosed("endset")
	}
	return func(r *run) flow {
		assign(r, value(r))
		return proceed
	}
}

func (p *parser) macroStatement() statement {
	name := p.name()
	var parameters []string
	var defaults []expression
	p.expect("(")
	p.commaSeparated(")", func() {
		parameter := p.name()
		value := constant(undefined{parameter})
		if p.accept("=") {
			value = p.expression()
		}
		parameters, defaults = append(parameters, parameter), append(defaults, value)
	})
	body := p.enclosed("endmacro")
	return func(r *run) flow {
		home := r.scope
		r.set(name, function(func(r *run, args arguments) Value {
			r.descend()
			defer r.ascend()
			r.spend(len(parameters) * (1 + len(args.named)))
			values := args.bind(name, parameters...)
			return r.capture(func() {
				r.within(home, func() {
					for i, value := range values {
						if isOmitted(value) {
							value = defaults[i](r)
						}
						r.set(parameters[i], value)
					}
					body(r)
				})
			})
		}))
		return proceed
	}
}

// generationStatement is transformers' mark for the text that the model writes.
func (p *parser) generationStatement() statement {
	body := p.enclosed("endgeneration")
	return func(r *run) flow {
		from := r.out.Len()
		r.within(r.scope, func() { body(r) })
		r.generated = append(r.generated, Span{from, r.out.Len()})
		r.movable = r.movable || r.out != r.output
		return proceed
	}
}
