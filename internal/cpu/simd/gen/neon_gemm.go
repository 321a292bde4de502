package main

// rowsFrom gives the addresses of some rows that are a number of elements apart.
func (a *arm) rowsFrom(first, stride scalar, n int) []scalar {
	rows := []scalar{a.scalarCopy(first)}
	for len(rows) < n {
		rows = append(rows, a.offsetBy(a.scalar(), rows[len(rows)-1], stride, a.elem.bytes))
	}
	return rows
}

func (a *arm) zeros(rows, columns int) []vectors {
	sums := make([]vectors, rows)
	for i := range rows * columns {
		sums[i/columns] = append(sums[i/columns], a.op(zeroAll))
	}
	return sums
}

func (a *arm) product(rows int, form productForm) {
	panelBytes := a.isa.gemmVectors * a.isa.bytes
	b, c, init := a.field("B"), a.field("C"), a.field("Init")
	aRow, bRow, cRow, initRow := a.field("ARow"), a.field("BRow"), a.field("CRow"), a.field("InitRow")
	a.while(a.field("Panels"), 1, func() {
		sums, right, depth := a.zeros(rows, a.isa.gemmVectors), b, a.field("Depth")
		aRows, aDepth := rows, a.elem.bytes
		if form == packedProduct {
			aRows, aDepth = 1, gemmRows*a.elem.bytes
		}
		left := a.rowsFrom(a.field("A"), aRow, aRows)
		if form == inPlaceProduct {
			right = a.scalarCopy(b)
			a.advance(b, panelBytes)
		}
		for _, unroll := range []int{gemmUnroll, 1} {
			a.while(depth, unroll, func() {
				for k := range unroll {
					a.rankOne(sums, left, k*aDepth, right)
					if form == inPlaceProduct {
						a.offsetBy(right, right, bRow, a.elem.bytes)
					} else {
						a.advance(right, panelBytes)
					}
				}
				for _, row := range left {
					a.advance(row, unroll*aDepth)
				}
			})
		}
		from, to := a.scalarCopy(init), a.scalarCopy(c)
		for _, row := range sums {
			for j, v := range row {
				a.store(a.isa.bytes, a.op(fadd, v, a.load(a.isa.bytes, from, j*a.isa.bytes)), to, j*a.isa.bytes)
			}
			a.offsetBy(from, from, initRow, a.elem.bytes)
			a.offsetBy(to, to, cRow, a.elem.bytes)
		}
		a.advance(c, panelBytes)
		a.advance(init, panelBytes)
	})
}

// rankOne adds a column of A times a row of B. If A has one address, the column lies there.
func (a *arm) rankOne(sums []vectors, left []scalar, offset int, right scalar) {
	var row vectors
	for j := range sums[0] {
		row = append(row, a.load(a.isa.bytes, right, j*a.isa.bytes))
	}
	for i := range sums {
		x := a.load(a.elem.bytes, left[i%len(left)], offset+i/len(left)*a.elem.bytes)
		for j, y := range row {
			a.into(fmlaByLane, sums[i][j], y, x)
		}
	}
}

func (a *arm) dots(rows int) {
	b, c, aRow, bRow, cRow := a.field("B"), a.field("C"), a.field("ARow"), a.field("BRow"), a.field("CRow")
	a.while(a.field("Panels"), 1, func() {
		sums, left, right := a.zeros(rows, dotColumns), a.rowsFrom(a.field("A"), aRow, rows), a.rowsFrom(b, bRow, dotColumns)
		next := func(addresses []scalar) (loaded vectors) {
			for _, at := range addresses {
				loaded = append(loaded, a.load(a.isa.bytes, at, 0))
				a.advance(at, a.isa.bytes)
			}
			return loaded
		}
		a.while(a.field("Depth"), a.lanes(), func() {
			x, y := next(left), next(right)
			for i := range rows * dotColumns {
				a.into(fmla, sums[i/dotColumns][i%dotColumns], x[i/dotColumns], y[i%dotColumns])
			}
		})
		for i, to := range a.rowsFrom(c, cRow, rows) {
			totals := vectors{a.op(faddp, sums[i][0], sums[i][1]), a.op(faddp, sums[i][2], sums[i][3])}
			if a.elem.bytes == 4 {
				totals = vectors{a.op(faddp, totals...)}
			}
			for j, v := range totals {
				a.store(a.isa.bytes, a.op(fadd, v, a.load(a.isa.bytes, to, j*a.isa.bytes)), to, j*a.isa.bytes)
			}
		}
		a.offsetBy(b, b, bRow, dotColumns*a.elem.bytes)
		a.advance(c, dotColumns*a.elem.bytes)
	})
}

// panelBytes is the size of a panel whose rows have so many bytes.
func (a *arm) panelBytes(row int) scalar {
	bytes := a.field("Depth")
	a.emit("MOVD $%d, %s", row, spare)
	a.emit("MUL %s, %s", spare, bytes)
	return bytes
}

func (a *arm) pack(width int) {
	bytes := width * a.elem.bytes
	dst, src, stride, panel := a.field("Dst"), a.field("Src"), a.field("Stride"), a.panelBytes(bytes)
	a.while(a.field("Depth"), 1, func() {
		from, to := a.scalarCopy(src), a.scalarCopy(dst)
		a.while(a.field("Panels"), 1, func() {
			for at := 0; at < bytes; at += a.isa.bytes {
				size := min(bytes-at, a.isa.bytes)
				a.store(size, a.load(size, from, at), to, at)
			}
			a.advance(from, bytes)
			a.offsetBy(to, to, panel, 1)
		})
		a.offsetBy(src, src, stride, a.elem.bytes)
		a.advance(dst, bytes)
	})
}

// packTransposed transposes squares of a vector a side, then the last columns singly.
func (a *arm) packTransposed(width int) {
	side, pitch := a.lanes(), width*a.elem.bytes
	dst, src, stride, panel, strips := a.field("Dst"), a.field("Src"), a.field("Stride"), a.panelBytes(pitch), a.scalar()
	a.while(a.field("Panels"), 1, func() {
		a.emit("MOVD $%d, %s", width/side, strips)
		a.while(strips, 1, func() {
			from, to, depth := a.rowsFrom(src, stride, side), a.scalarCopy(dst), a.field("Depth")
			take := func(bytes int) (loaded vectors) {
				for _, at := range from {
					loaded = append(loaded, a.load(bytes, at, 0))
					a.advance(at, bytes)
				}
				return loaded
			}
			a.while(depth, side, func() {
				for i, v := range a.transposed(take(a.isa.bytes)) {
					a.store(a.isa.bytes, v, to, i*pitch)
				}
				a.advance(to, side*pitch)
			})
			a.while(depth, 1, func() {
				for i, v := range take(a.elem.bytes) {
					a.store(a.elem.bytes, v, to, i*a.elem.bytes)
				}
				a.advance(to, pitch)
			})
			a.offsetBy(src, src, stride, a.isa.bytes)
			a.advance(dst, a.isa.bytes)
		})
		a.advance(a.offsetBy(dst, dst, panel, 1), -pitch)
	})
}

func (a *arm) transposed(rows vectors) vectors {
	weave := func(bytes int, x, y vector) vectors {
		return vectors{a.op(trn1.on(bytes), x, y), a.op(trn2.on(bytes), x, y)}
	}
	if a.elem.bytes == 8 {
		return weave(8, rows[0], rows[1])
	}
	top, bottom := weave(4, rows[0], rows[1]), weave(4, rows[2], rows[3])
	even, odd := weave(8, top[0], bottom[0]), weave(8, top[1], bottom[1])
	return vectors{even[0], odd[0], even[1], odd[1]}
}
