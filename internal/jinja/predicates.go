package jinja

// typeTests are the tests that take no argument.
var typeTests = map[string]func(Value) bool{
	"defined":   func(v Value) bool { return !is[undefined](v) },
	"undefined": is[undefined],
	"none":      func(v Value) bool { return v == nil },
	"boolean":   is[bool],
	"true":      func(v Value) bool { return is[bool](v) && truth(v) },
	"false":     func(v Value) bool { return is[bool](v) && !truth(v) },
	"integer":   is[int],
	"float":     is[float64],
	"number":    func(v Value) bool { return is[bool](v) || is[int](v) || is[float64](v) },
	"string":    is[string],
	"mapping":   is[*Dict],
	"callable":  func(v Value) bool { return is[function](v) || is[undefined](v) },
	"sequence":  isSequence,
	"iterable":  func(v Value) bool { return isSequence(v) || is[generator](v) },
	"even":      func(v Value) bool { return as[int](v)%2 == 0 },
	"odd":       func(v Value) bool { return as[int](v)%2 != 0 },
}

func isSequence(v Value) bool {
	return is[List](v) || is[tuple](v) || is[string](v) || is[*Dict](v) || is[undefined](v)
}

// comparingTests gives the operator that each stands for.
var comparingTests = map[string]string{
	"==": "==", "eq": "==", "equalto": "==", "!=": "!=", "ne": "!=", "in": "in",
	"<": "<", "lt": "<", "lessthan": "<", "<=": "<=", "le": "<=", ">": ">", "gt": ">", "greaterthan": ">", ">=": ">=", "ge": ">=",
}

// test is "v is name(args)".
func (r *run) test(name string, v Value, args arguments) bool {
	if passes, ok := typeTests[name]; ok {
		args.bind(name)
		return passes(v)
	}
	other, _ := args.shift("the test " + name)
	switch sign, ok := comparingTests[name]; {
	case ok:
		return r.holds(v, sign, other)
	case name == "divisibleby":
		return !truth(r.operate(v, "%", other))
	case name != "sameas":
		fail("the test %.40s is not supported", name)
	case other != nil && !is[bool](other) && !is[*Dict](other):
		fail("sameas of %s is not supported", typeName(other))
	}
	return v == other
}
