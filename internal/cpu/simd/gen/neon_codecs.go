package main

// widen loads the i-th vector of float32 from a storage format.
func (a *arm) widen(s storage, base scalar, i int) vector {
	bytes := a.lanes() * s.bytes
	v := a.load(min(bytes, a.isa.bytes), base, i*bytes)
	switch s {
	case asFloat16:
		return a.op(fromHalf, v)
	case asBFloat16:
		return a.op(toHighBits, v)
	case asFloat64:
		return a.into(narrowHigh, a.op(narrowLow, v), a.load(a.isa.bytes, base, i*bytes+a.isa.bytes))
	case asUint8:
		return a.op(ucvtf, a.op(extendWords, a.op(extendBytes, v)))
	default:
		return v
	}
}

func (a *arm) narrow(s storage, v vector, base scalar, i int) {
	bytes := a.lanes() * s.bytes
	switch s {
	case asFloat16:
		v = a.op(toHalf, v)
	case asBFloat16:
		odd := a.op(vand, a.op(shiftDown16, v), a.pattern(1))
		rounded, quiet := a.op(integerAdd, a.op(integerAdd, v, a.pattern(0x7fff)), odd), a.op(vorr, v, a.pattern(0x400000))
		v = a.op(highBits, a.into(bsl, a.op(fcmeq, v, v), rounded, quiet))
	case asFloat64:
		a.store(a.isa.bytes, a.op(widenHigh, v), base, i*bytes+a.isa.bytes)
		v = a.op(widenLow, v)
	}
	a.store(min(bytes, a.isa.bytes), v, base, i*bytes)
}

// convert ends each row with a vector that may overlap the one before.
func (a *arm) convert(s storage, loads bool) {
	wideRow, storedRow, wideStride, storedStride := a.field("Wide"), a.field("Stored"), a.field("WideStride"), a.field("StoredStride")
	a.while(a.field("Rows"), 1, func() {
		wide, stored, left := a.scalarCopy(wideRow), a.scalarCopy(storedRow), a.field("Cols")
		step := func(width int) {
			for i := range width {
				if loads {
					a.narrow(asFloat32, a.widen(s, stored, i), wide, i)
				} else {
					a.narrow(s, a.widen(asFloat32, wide, i), stored, i)
				}
			}
			a.advance(wide, width*a.isa.bytes)
			a.advance(stored, width*a.lanes()*s.bytes)
		}
		for _, width := range []int{bundleWidth, 1} {
			a.while(left, width*a.lanes(), func() { step(width) })
		}
		done := a.label()
		a.emit("CBZ %s, %s", left, done)
		a.advance(left, -a.lanes())
		a.offsetBy(wide, wide, left, 4)
		a.offsetBy(stored, stored, left, s.bytes)
		step(1)
		a.emit("%s:", done)
		a.offsetBy(wideRow, wideRow, wideStride, 4)
		a.offsetBy(storedRow, storedRow, storedStride, s.bytes)
	})
}
