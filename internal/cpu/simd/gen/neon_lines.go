package main

import "slices"

// vectors lie side by side in a step, so that their dependency chains overlap.
type vectors []vector

// armLine emits one line kernel. NEON has no masks, so the end of a row goes an element at a time.
type armLine struct {
	*arm
	kernel lineKernel[vectors]
	layout layout
	half   halfFields
	bases  map[string]scalar
	column scalar
	width  int
	single bool // the step is of one element, which is in every lane
}

func (a *arm) line(k lineKernel[vectors], along layout, half halfFields) {
	l := &armLine{arm: a, kernel: k, layout: along, half: half, bases: map[string]scalar{}, column: a.scalar()}
	streams, params := k.used("X", "Y", "Z", "Out"), k.used("A", "B", "C", "Acc")
	for _, field := range slices.Concat(streams, params) {
		l.bases[field] = a.field(field)
	}
	stride := a.field("Stride")
	a.while(a.field("Rows"), 1, func() {
		l.row()
		for _, field := range streams {
			a.offsetBy(l.bases[field], l.bases[field], stride, l.elementBytes(field))
		}
		for i := 0; along == alongRows && i < len(params); i++ {
			a.advance(l.bases[params[i]], a.elem.bytes)
		}
	})
}

func (l *armLine) row() {
	perRow, left := l.kernel.reduce != noReduction && l.layout == alongRows, l.field("Cols")
	var acc vector
	l.emit("MOVD $0, %s", l.column)
	if perRow {
		acc = l.pattern(l.bitsOf(l.kernel.reduce.neutral()))
	}
	steps := []int{bundleWidth * l.lanes(), l.lanes(), 1}
	if l.half.names != nil {
		steps = steps[:1]
	}
	for _, elements := range steps {
		l.width, l.single = max(elements/l.lanes(), 1), elements == 1
		l.while(left, elements, func() {
			l.step(acc)
			l.advance(l.column, elements)
		})
	}
	if perRow {
		l.foldLanes(acc)
	}
}

func (l *armLine) widens() bool {
	return l.kernel.reduce == wideSum && l.elem.bytes == 4 && l.layout == alongRows
}

// combine gives the reduction's instructions: between vectors, and between neighbouring lanes.
func (l *armLine) combine() (across, pairwise opcode) {
	switch {
	case l.kernel.reduce == maximum:
		return fmax, fmaxp
	case l.kernel.reduce == minimum:
		return fmin, fminp
	case l.widens():
		return fadd.on(8), faddp.on(8)
	default:
		return fadd, faddp
	}
}

func (l *armLine) step(acc vector) {
	v := l.kernel.formula(l)
	if l.kernel.uses("Out") {
		l.write("Out", v)
	}
	combine, _ := l.combine()
	switch {
	case l.kernel.reduce == noReduction:
		return
	case l.layout == downColumns:
		l.write("Acc", l.apply(combine, v, l.in("Acc")))
		return
	case l.single:
		v = vectors{l.into(insertFirst[l.elem.bytes], l.number(l.kernel.reduce.neutral())[0], v[0])}
	}
	if l.widens() {
		v = l.apply(combine, l.apply(widenLow, v), l.apply(widenHigh, v))
	}
	for n := len(v) / 2; n > 0; n /= 2 {
		v = l.apply(combine, v[:n], v[n:])
	}
	l.into(combine, acc, acc, v[0])
}

// foldLanes combines the lanes of the row's result into its element of Acc.
func (l *armLine) foldLanes(acc vector) {
	combine, pairwise := l.combine()
	acc = l.op(pairwise, acc, acc)
	if l.widens() {
		acc, combine = l.op(narrowLow, acc), fadd
	} else if l.elem.bytes == 4 {
		acc = l.op(pairwise, acc, acc)
	}
	l.store(l.elem.bytes, l.op(combine, acc, l.load(l.elem.bytes, l.bases["Acc"], 0)), l.bases["Acc"], 0)
}

func (l *armLine) elementBytes(field string) int {
	if l.half.has(field) {
		return l.half.bytes
	}
	return l.elem.bytes
}

func (l *armLine) each(f func(i int) vector) vectors {
	v := make(vectors, l.width)
	for i := range v {
		v[i] = f(i)
	}
	return v
}

func (l *armLine) in(field string) vectors {
	at := l.offsetBy(spare, l.bases[field], l.column, l.elementBytes(field))
	return l.each(func(i int) vector {
		switch {
		case l.half.has(field):
			return l.widen(l.half.storage, at, i)
		case l.single:
			return l.broadcast(at)
		default:
			return l.load(l.isa.bytes, at, i*l.isa.bytes)
		}
	})
}

func (l *armLine) write(field string, values vectors) {
	at := l.offsetBy(spare, l.bases[field], l.column, l.elementBytes(field))
	for i, v := range values {
		switch {
		case l.half.has(field):
			l.narrow(l.half.storage, v, at, i)
		case l.single:
			l.store(l.elem.bytes, v, at, 0)
		default:
			l.store(l.isa.bytes, v, at, i*l.isa.bytes)
		}
	}
}

func (l *armLine) shared(v vector) vectors { return slices.Repeat(vectors{v}, l.width) }

func (l *armLine) param(field string) vectors {
	if l.layout == downColumns {
		return l.in(field)
	}
	return l.shared(l.broadcast(l.bases[field]))
}

func (l *armLine) k() vectors {
	l.emit("ADD $%d, R0, %s", l.offsets["K"], spare)
	return l.shared(l.broadcast(spare))
}

func (l *armLine) number(v float64) vectors { return l.shared(l.pattern(l.bitsOf(v))) }

func (l *armLine) apply(o opcode, operands ...vectors) (results vectors) {
	for i := range operands[0] {
		var sources vectors
		for _, operand := range operands {
			sources = append(sources, operand[i])
		}
		results = append(results, l.op(o, sources...))
	}
	return results
}

// update is for an instruction that reads its destination.
func (l *armLine) update(o opcode, start, x, y vectors) vectors {
	return l.each(func(i int) vector { return l.into(o, l.copyOf(start[i]), x[i], y[i]) })
}

func (l *armLine) add(x, y vectors) vectors        { return l.apply(fadd, x, y) }
func (l *armLine) sub(x, y vectors) vectors        { return l.apply(fsub, x, y) }
func (l *armLine) mul(x, y vectors) vectors        { return l.apply(fmul, x, y) }
func (l *armLine) div(x, y vectors) vectors        { return l.apply(fdiv, x, y) }
func (l *armLine) and(x, y vectors) vectors        { return l.apply(vand, x, y) }
func (l *armLine) or(x, y vectors) vectors         { return l.apply(vorr, x, y) }
func (l *armLine) xor(x, y vectors) vectors        { return l.apply(veor, x, y) }
func (l *armLine) max(x, y vectors) vectors        { return l.apply(fmax, x, y) }
func (l *armLine) sqrt(x vectors) vectors          { return l.apply(fsqrt, x) }
func (l *armLine) toExponent(x vectors) vectors    { return l.apply(shiftToExponent[l.elem.bytes], x) }
func (l *armLine) mulAdd(x, y, z vectors) vectors  { return l.update(fmla, z, x, y) }
func (l *armLine) mulFrom(x, y, z vectors) vectors { return l.update(fmls, z, x, y) }

func (l *armLine) compare(p predicate, x, y vectors) vectors {
	return l.apply(map[predicate]opcode{equal: fcmeq, above: fcmgt}[p], x, y)
}

func (l *armLine) where(p predicate, x, y, v vectors) vectors {
	if p == notEqual {
		return l.apply(bic, v, l.compare(equal, x, y))
	}
	return l.and(v, l.compare(p, x, y))
}

func (l *armLine) choose(p predicate, x, y, then, otherwise vectors) vectors {
	if p == notEqual {
		p, then, otherwise = equal, otherwise, then
	}
	return l.update(bsl, l.compare(p, x, y), then, otherwise)
}

func (l *armLine) polynomial(x vectors, coefficients []float64) vectors {
	last := len(coefficients) - 1
	p := l.number(coefficients[last])
	for i := last - 1; i >= 0; i-- {
		p = l.mulAdd(p, x, l.number(coefficients[i]))
	}
	return p
}

func (l *armLine) exp2(x, k vectors, coefficients []float64) vectors {
	return exp2BySplit(l, x, k, coefficients)
}

func (a *arm) drain() {
	totals, acc, n := a.field("Totals"), a.field("Acc"), a.field("N")
	a.advance(n, drainStep-1)
	a.while(n, drainStep, func() {
		pair := 2 * a.elem.bytes
		for i := range drainStep / 2 {
			v := a.load(pair, acc, i*pair)
			if a.elem.bytes == 4 {
				v = a.op(widenLow, v)
			}
			a.store(a.isa.bytes, a.op(fadd.on(8), v, a.load(a.isa.bytes, totals, i*a.isa.bytes)), totals, i*a.isa.bytes)
			a.store(pair, a.op(zeroAll), acc, i*pair)
		}
		a.advance(totals, drainStep*8)
		a.advance(acc, drainStep*a.elem.bytes)
	})
}
