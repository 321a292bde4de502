package main

import (
	"fmt"
	"strings"
)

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

func (a *arm) product(rows int, form productForm, s storage) {
	columns := form.vectors(a.target) * a.lanes()
	b, c, init := a.field("B"), a.field("C"), a.field("Init")
	aRow, bRow, cRow, initRow := a.field("ARow"), a.field("BRow"), a.field("CRow"), a.field("InitRow")
	a.while(a.field("Panels"), 1, func() {
		var sums []vectors
		if form.extends {
			sums = a.loadTile(rows, a.scalarCopy(init), initRow)
		} else {
			sums = a.zeros(rows, form.vectors(a.target))
		}
		right, depth := b, a.field("Depth")
		aRows, aDepth := rows, a.elem.bytes
		if form.packedA {
			aRows, aDepth = 1, gemmRows*a.elem.bytes
		}
		var aStep scalar
		if form.extends {
			aDepth, aStep = 0, a.field("ADepth")
		}
		left := a.rowsFrom(a.field("A"), aRow, aRows)
		if form.inPlace {
			right = a.scalarCopy(b)
			a.advance(b, columns*s.bytes)
		}
		for _, unroll := range []int{gemmUnroll, 1} {
			a.while(depth, unroll, func() {
				for k := range unroll {
					a.rankOne(sums, left, k*aDepth, right, s)
					if form.inPlace {
						a.offsetBy(right, right, bRow, s.bytes)
					} else {
						a.advance(right, a.panelWidth()*a.elem.bytes)
					}
					for _, row := range left {
						if form.extends {
							a.offsetBy(row, row, aStep, a.elem.bytes)
						} else if k == unroll-1 {
							a.advance(row, unroll*aDepth)
						}
					}
				}
			})
		}
		if !form.extends {
			a.addTile(sums, a.scalarCopy(init), initRow)
		}
		a.storeTile(sums, a.scalarCopy(c), cRow)
		a.advance(c, columns*a.elem.bytes)
		a.advance(init, columns*a.elem.bytes)
	})
}

// loadTile, addTile and storeTile move their address down the rows.
func (a *arm) loadTile(rows int, from, stride scalar) []vectors {
	tile := make([]vectors, rows)
	for i := range tile {
		for j := range a.isa.gemmVectors {
			tile[i] = append(tile[i], a.load(a.isa.bytes, from, j*a.isa.bytes))
		}
		a.offsetBy(from, from, stride, a.elem.bytes)
	}
	return tile
}

func (a *arm) addTile(tile []vectors, from, stride scalar) {
	for _, row := range tile {
		for j, v := range row {
			a.into(fadd, v, v, a.load(a.isa.bytes, from, j*a.isa.bytes))
		}
		a.offsetBy(from, from, stride, a.elem.bytes)
	}
}

func (a *arm) storeTile(tile []vectors, to, stride scalar) {
	for _, row := range tile {
		for j, v := range row {
			a.store(a.isa.bytes, v, to, j*a.isa.bytes)
		}
		a.offsetBy(to, to, stride, a.elem.bytes)
	}
}

// rankOne adds a column of A times a row of B. If A has one address, the column lies there.
func (a *arm) rankOne(sums []vectors, left []scalar, offset int, right scalar, s storage) {
	var row vectors
	for j := range sums[0] {
		row = append(row, a.widen(s, right, j))
	}
	for i := range sums {
		x := a.load(a.elem.bytes, left[i%len(left)], offset+i/len(left)*a.elem.bytes)
		for j, y := range row {
			a.into(fmlaByLane, sums[i][j], y, x)
		}
	}
}

// fmlaLane is fmlaByLane for any lane.
func (a *arm) fmlaLane(lane int) opcode {
	const low, high = 21, 11 // the bits of the index
	index := uint32(lane&1)<<low | uint32(lane>>1)<<high
	if a.elem.bytes == 8 {
		index = uint32(lane) << high
	}
	return opcode{fmlaByLane.bits | index, strings.Replace(fmlaByLane.syntax, "[0]", fmt.Sprintf("[%d]", lane), 1)}
}

func (a *arm) stripStep(storage) int { return a.lanes() }

// columns transposes a square of stored rows, and leaves from at the row after them.
func (a *arm) columns(s storage, from, stride scalar) vectors {
	var rows vectors
	for range a.lanes() {
		rows = append(rows, a.widen(s, from, 0))
		a.offsetBy(from, from, stride, s.bytes)
	}
	return a.transposed(rows)
}

func (a *arm) dots(rows int, s storage) {
	groups := a.groupsAtOnce(rows)
	b, c, init := a.field("B"), a.field("C"), a.field("Init")
	aRow, bRow, cRow, initRow := a.field("ARow"), a.field("BRow"), a.field("CRow"), a.field("InitRow")
	passes, right, from := a.scalar(), a.scalar(), a.scalar()
	a.emit("MOVD $%d, %s", a.dotColumns()/a.lanes()/groups, passes)
	a.while(passes, 1, func() {
		sums, left := a.zeros(rows, groups), a.rowsFrom(a.field("A"), aRow, rows)
		a.emit("MOVD %s, %s", b, right)
		a.while(a.field("Depth"), a.lanes(), func() {
			var x vectors
			for _, at := range left {
				x = append(x, a.load(a.isa.bytes, at, 0))
				a.advance(at, a.isa.bytes)
			}
			a.emit("MOVD %s, %s", right, from)
			for group := range groups {
				for k, y := range a.columns(s, from, bRow) {
					for i := range sums {
						a.into(a.fmlaLane(k), sums[i][group], y, x[i])
					}
				}
			}
			a.advance(right, a.lanes()*s.bytes)
		})
		a.addTile(sums, a.scalarCopy(init), initRow)
		a.storeTile(sums, a.scalarCopy(c), cRow)
		for range groups {
			a.offsetBy(b, b, bRow, a.lanes()*s.bytes)
		}
		a.advance(c, groups*a.isa.bytes)
		a.advance(init, groups*a.isa.bytes)
	})
}

func (a *arm) packStrip(s storage) {
	dst, src, stride, pitch, to := a.field("Dst"), a.field("Src"), a.field("Stride"), a.field("Pitch"), a.scalar()
	a.while(a.field("Depth"), a.lanes(), func() {
		from := a.scalarCopy(src)
		for group := range a.strip() / a.lanes() {
			a.emit("MOVD %s, %s", dst, to)
			for _, v := range a.columns(s, from, stride) {
				a.store(a.isa.bytes, v, to, group*a.isa.bytes)
				a.offsetBy(to, to, pitch, a.elem.bytes)
			}
		}
		a.advance(src, a.lanes()*s.bytes)
		a.emit("MOVD %s, %s", to, dst)
	})
}

// panelBytes is the size of a panel whose rows have so many bytes.
func (a *arm) panelBytes(row int) scalar {
	bytes := a.field("Depth")
	a.emit("MOVD $%d, %s", row, spare)
	a.emit("MUL %s, %s", spare, bytes)
	return bytes
}

func (a *arm) pack(width int, s storage) {
	bytes := width * a.elem.bytes
	dst, src, stride, panel := a.field("Dst"), a.field("Src"), a.field("Stride"), a.panelBytes(bytes)
	unit := 1
	if width == gemmRows {
		panel, unit = a.field("Pitch"), a.elem.bytes
	}
	a.while(a.field("Depth"), 1, func() {
		from, to := a.scalarCopy(src), a.scalarCopy(dst)
		a.while(a.field("Panels"), 1, func() {
			for at := 0; at < bytes; at += a.isa.bytes {
				if size := bytes - at; size < a.isa.bytes { // only in a panel of A, which is plain
					a.store(size, a.load(size, from, at), to, at)
				} else {
					a.store(a.isa.bytes, a.widen(s, from, at/a.isa.bytes), to, at)
				}
			}
			a.advance(from, width*s.bytes)
			a.offsetBy(to, to, panel, unit)
		})
		a.offsetBy(src, src, stride, s.bytes)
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
