package jinja

import "slices"

type expression func(*run) Value

// A link is an operation on the value to its left.
type link func(*run, Value) Value

func constant(v Value) expression {
	return func(r *run) Value {
		r.spend(1)
		return v
	}
}

// chain parses links until next returns nil. They run in a loop, so a long chain needs no stack.
func chain(first expression, next func() link) expression {
	var links []link
	for l := next(); l != nil; l = next() {
		links = append(links, l)
	}
	if links == nil {
		return first
	}
	return func(r *run) Value {
		r.spend(len(links))
		v := first(r)
		for _, l := range links {
			v = l(r, v)
		}
		return v
	}
}

func evaluate(r *run, expressions []expression) []Value {
	r.spend(1)
	values := make([]Value, len(expressions))
	for i, e := range expressions {
		values[i] = e(r)
	}
	return values
}

// tuple parses one item, or several with commas.
func (p *parser) tuple(item func() expression) expression {
	items := []expression{item()}
	if !p.sees(",") {
		return items[0]
	}
	for p.accept(",") && !p.sees(")") && !p.sees("%}") && !p.sees("}}") {
		items = append(items, item())
	}
	return func(r *run) Value { return tuple(evaluate(r, items)) }
}

// The methods from here to primary are the levels of precedence, loosest first.

func (p *parser) expression() expression {
	defer p.ascendTo(p.depth)
	p.descend()
	e := p.disjunction()
	for p.accept("if") {
		p.descend()
		then, condition, otherwise := e, p.disjunction(), constant(undefined{"else"})
		if p.accept("else") {
			otherwise = p.expression()
		}
		e = func(r *run) Value {
			if truth(condition(r)) {
				return then(r)
			}
			return otherwise(r)
		}
	}
	return e
}

func (p *parser) disjunction() expression { return p.logical("or", true, p.conjunction) }
func (p *parser) conjunction() expression { return p.logical("and", false, p.negation) }

// logical keeps the first operand whose truth is decisive.
func (p *parser) logical(word string, decisive bool, operand func() expression) expression {
	return chain(operand(), func() link {
		if !p.accept(word) {
			return nil
		}
		right := operand()
		return func(r *run, v Value) Value {
			if truth(v) == decisive {
				return v
			}
			return right(r)
		}
	})
}

func (p *parser) negation() expression {
	if !p.accept("not") {
		return p.comparison()
	}
	defer p.ascendTo(p.depth)
	p.descend()
	operand := p.negation()
	return func(r *run) Value {
		r.spend(1)
		return !truth(operand(r))
	}
}

func (p *parser) comparison() expression {
	first := p.sum()
	var signs []string
	var operands []expression
	for sign := p.comparisonSign(); sign != ""; sign = p.comparisonSign() {
		signs, operands = append(signs, sign), append(operands, p.sum())
	}
	if signs == nil {
		return first
	}
	return func(r *run) Value {
		left := first(r)
		for i, sign := range signs {
			right := operands[i](r)
			if !r.holds(left, sign, right) {
				return false
			}
			left = right
		}
		return true
	}
}

func (p *parser) comparisonSign() string {
	if p.accept("not", "in") {
		return "not in"
	}
	return p.oneOf("==", "!=", "<", "<=", ">", ">=", "in")
}

func (p *parser) oneOf(signs ...string) string {
	for _, sign := range signs {
		if p.accept(sign) {
			return sign
		}
	}
	return ""
}

func (p *parser) sum() expression           { return p.binary(p.concatenation, "+", "-") }
func (p *parser) concatenation() expression { return p.binary(p.product, "~") }
func (p *parser) product() expression       { return p.binary(p.power, "*", "/", "//", "%") }
func (p *parser) power() expression         { return p.binary(p.filtered, "**") }
func (p *parser) filtered() expression      { return p.filters(p.signed()) }

func (p *parser) binary(operand func() expression, signs ...string) expression {
	return chain(operand(), func() link {
		sign := p.oneOf(signs...)
		if sign == "" {
			return nil
		}
		right := operand()
		return func(r *run, v Value) Value { return r.operate(v, sign, right(r)) }
	})
}

// filters parses the filters and tests that follow e.
func (p *parser) filters(e expression) expression {
	return chain(e, func() link {
		switch {
		case p.accept("|"):
			name, args := p.name(), p.optionalArguments()
			return func(r *run, v Value) Value { return r.filter(name, v, args(r)) }
		case p.accept("is"):
			negated := p.accept("not")
			name, args := p.name(), p.testArguments()
			return func(r *run, v Value) Value { return r.test(name, v, args(r)) != negated }
		}
		return nil
	})
}

func (p *parser) signed() expression {
	sign := p.oneOf("-", "+")
	if sign == "" {
		return p.postfix()
	}
	defer p.ascendTo(p.depth)
	p.descend()
	operand := p.signed()
	return func(r *run) Value { return r.operate(0, sign, operand(r)) }
}

func (p *parser) postfix() expression {
	return chain(p.primary(), func() link {
		switch {
		case p.sees("("):
			args := p.optionalArguments()
			return func(r *run, v Value) Value { return r.call(v, args(r)) }
		case p.accept("["):
			return p.subscript()
		case !p.accept("."):
			return nil
		case is[int](p.tokens[0].value):
			index := p.next().value
			return func(r *run, v Value) Value { return r.item(v, index) }
		}
		name := p.name()
		return func(r *run, v Value) Value { return r.attribute(v, name) }
	})
}

func (p *parser) subscript() link {
	var bounds []expression
	for more := true; more; more = len(bounds) < 3 && p.accept(":") {
		if p.sees(":") || (bounds != nil && p.sees("]")) {
			bounds = append(bounds, constant(nil))
		} else {
			bounds = append(bounds, p.expression())
		}
	}
	p.expect("]")
	switch len(bounds) {
	case 1:
		return func(r *run, v Value) Value { return r.item(v, bounds[0](r)) }
	case 2:
		bounds = append(bounds, constant(nil))
	}
	return func(r *run, v Value) Value { return r.slice(v, bounds[0](r), bounds[1](r), bounds[2](r)) }
}

var namedConstants = map[string]Value{"true": true, "True": true, "false": false, "False": false, "none": nil, "None": nil}

func (p *parser) primary() expression {
	t := p.next()
	switch {
	case t.kind == nameToken:
		if value, ok := namedConstants[t.text]; ok {
			return constant(value)
		}
		return func(r *run) Value {
			r.spend(1 + len(t.text)/bytesPerStep)
			return r.lookUp(t.text)
		}
	case t.kind == literalToken:
		for is[string](t.value) && is[string](p.tokens[0].value) {
			t.value = t.value.(string) + p.next().value.(string)
		}
		return constant(t.value)
	case t.text == "(":
		if p.accept(")") {
			return constant(tuple{})
		}
		e := p.tuple(p.expression)
		p.expect(")")
		return e
	case t.text == "[":
		var items []expression
		p.commaSeparated("]", func() { items = append(items, p.expression()) })
		return func(r *run) Value { return List(evaluate(r, items)) }
	case t.text != "{":
		fail("expected a value, and found %.40s", t.text)
	}
	return p.dict()
}

func (p *parser) dict() expression {
	var keysAndValues []expression
	p.commaSeparated("}", func() {
		key := p.expression()
		p.expect(":")
		keysAndValues = append(keysAndValues, key, p.expression())
	})
	return func(r *run) Value {
		r.spend(dictSteps)
		d := &Dict{}
		for pair := range slices.Chunk(evaluate(r, keysAndValues), 2) {
			d.set(r.weigh(pair[0]), pair[1])
		}
		return d
	}
}

// optionalArguments parses arguments in brackets, if there are any.
func (p *parser) optionalArguments() func(*run) arguments {
	var positional, named []expression
	var names []string
	if p.accept("(") {
		p.commaSeparated(")", func() {
			switch {
			case p.accept("**"):
				names, named = append(names, "**"), append(named, p.expression())
			case p.tokens[0].kind == nameToken && p.tokens[1].text == "=":
				names = append(names, p.name())
				p.expect("=")
				named = append(named, p.expression())
			default:
				positional = append(positional, p.expression())
			}
		})
	}
	return func(r *run) arguments {
		args := arguments{positional: evaluate(r, positional)}
		for i, name := range names {
			value := named[i](r)
			if name != "**" {
				args.named = append(args.named, binding{name, value})
				continue
			}
			for _, key := range r.iterate(as[*Dict](value)) {
				args.named = append(args.named, binding{as[string](key), r.item(value, key)})
			}
		}
		return args
	}
}

// testArguments also takes one argument with no brackets, as in "x is sameas false".
func (p *parser) testArguments() func(*run) arguments {
	t := p.tokens[0]
	isOperand := t.kind == nameToken && !slices.Contains([]string{"else", "or", "and", "if", "is"}, t.text)
	if !isOperand && t.kind != literalToken && !p.sees("[") && !p.sees("{") {
		return p.optionalArguments()
	}
	argument := p.postfix()
	return func(r *run) arguments { return arguments{positional: []Value{argument(r)}} }
}
