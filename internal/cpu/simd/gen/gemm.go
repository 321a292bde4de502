package main

import (
	"fmt"
	"strings"
)

// productForm is a family of microkernels, named as its field of simd.GEMM or simd.Reader is.
type productForm struct {
	name      string
	packedA   bool
	inPlace   bool // B is not packed
	oneVector bool // a tile is one vector wide
	extends   bool // the sums begin at Init, and A has any strides
}

var (
	plainProduct     = productForm{name: "Multiply"}
	packedProduct    = productForm{name: "MultiplyPacked", packedA: true}
	inPlaceProduct   = productForm{name: "MultiplyInPlace", inPlace: true}
	extendingProduct = productForm{name: "Extend", inPlace: true, extends: true}

	productForms = []productForm{
		plainProduct,
		packedProduct,
		{name: "Narrow", inPlace: true, oneVector: true},
		{name: "NarrowPacked", inPlace: true, oneVector: true, packedA: true},
	}

	// asPairs has two bfloat16 in each element, of both factors.
	asPairs = storage{"Pairs", 4}
)

// vectors is the number across a tile.
func (f productForm) vectors(t target) int {
	if f.oneVector {
		return 1
	}
	return t.isa.gemmVectors
}

// plain is the storage of the element type itself.
func (t target) plain() storage { return storage{"Plain", t.elem.bytes} }

// strip is the columns that are packed together: a cache line of them.
func (t target) strip() int { return cacheLine / t.elem.bytes }

// dotColumns are those of a call of Dots.
func (t target) dotColumns() int { return t.isa.dotStrips * t.strip() }

func (t target) panelWidth() int { return t.isa.gemmVectors * t.lanes() }

// groupsAtOnce is how many vectors of columns Dots takes together. Fewer rows
// need more, to hide the latency of their sums, and have the registers for it.
func (t target) groupsAtOnce(rows int) int {
	groups := t.dotColumns() / t.lanes()
	for groups*rows > t.isa.dotSums {
		groups /= 2
	}
	return groups
}

// family writes a routine for each number of rows.
func (c catalogue[V]) family(name string, s storage, body func(rows int)) string {
	return c.familyOf(gemmRows, name, s, body)
}

func (c catalogue[V]) familyOf(mostRows int, name string, s storage, body func(rows int)) string {
	var routines strings.Builder
	for rows := 1; rows <= mostRows; rows++ {
		routines.WriteString(c.routine(fmt.Sprint(name, rows, s.name), "Product[T]", func() { body(rows) }) + ",\n")
	}
	return fmt.Sprintf("%s: [PanelRows]func(*Product[%s]){\n%s},\n", name, c.elem.name, &routines)
}

func (c catalogue[V]) products(s storage, forms ...productForm) (fields string) {
	for _, form := range forms {
		fields += c.family(form.name, s, func(rows int) { c.product(rows, form, s) })
	}
	return fields
}

func (c catalogue[V]) packing(name string, body func()) string {
	return c.routine(name, "Pack[T]", body)
}

func (c catalogue[V]) gemm() string {
	plain := c.plain()
	packRows, packStrip := c.packers(plain)
	common := fmt.Sprintf("Width: %d,\nStrip: %d,\nLanes: %d,\nDepth: %d,\nDotColumns: %d,\nLongStreams: %d,\nExtendRows: %d,\nPackA: %s,\nPackB: %s,\nPackBT: %s,\n",
		c.panelWidth(), c.strip(), c.lanes(), c.isa.gemmDepth, c.dotColumns(), c.isa.longStreams, c.isa.extendRows,
		c.packing("PackA", func() { c.pack(gemmRows, plain) }), packRows, c.packing("PackBT", func() { c.packTransposed(c.panelWidth()) }))
	fields := common + c.products(plain, productForms...) + c.products(plain, inPlaceProduct) + "Plain: " + c.reader(plain, packRows, packStrip)
	if c.elem.bytes == 4 {
		for _, s := range []storage{asFloat16, asBFloat16} {
			packRows, packStrip := c.packers(s)
			fields += s.name + ": " + c.reader(s, packRows, packStrip)
		}
	}
	if x86, ok := c.emitter.(interface{ interleave() }); ok && c.isa == avx512 && c.elem.bytes == 4 {
		pairs := common + c.products(asPairs, productForms...) + "Plain: " + c.reader(asPairs, packRows, packStrip)
		pairs += "Interleave: " + c.packing("Interleave", x86.interleave)
		fmt.Fprintf(c.decls, "\nvar %sPairs = GEMM[float32]{\n%s,\n}\n", c.isa.name, pairs)
	}
	return fmt.Sprintf("GEMM[%s]{\n%s}", c.elem.name, fields)
}

func (c catalogue[V]) packers(s storage) (rows, strip string) {
	return c.packing("PackRows"+s.name, func() { c.pack(c.panelWidth(), s) }), c.packing("PackStrip"+s.name, func() { c.packStrip(s) })
}

func (c catalogue[V]) reader(s storage, packRows, packStrip string) string {
	fields := c.family("Dots", s, func(rows int) { c.dots(rows, s) }) + c.products(s, extendingProduct)
	if x86, ok := c.emitter.(interface{ slabDots(int, storage) }); ok && c.isa.longStreams > 0 {
		fields += c.familyOf(c.isa.longStreams, "SlabDots", s, func(rows int) { x86.slabDots(rows, s) })
	}
	return fmt.Sprintf("Reader[%s]{\nStep: %d,\n%sPackRows: %s,\nPackStrip: %s,\n},\n", c.elem.name, c.stripStep(s), fields, packRows, packStrip)
}
