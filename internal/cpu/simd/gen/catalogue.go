package main

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// argumentFields must match the types of these names in package simd. T stands for the element type.
var argumentFields = map[string]string{
	"Tile[T]":  "X, Y, Z, Out, A, B, C, Acc []T; Rows, Cols, Stride int; Next, NextToo uintptr; NextSize int; K T",
	"Drain[T]": "Totals []float64; Acc []T; N int",
	"Product[T]": "A, B, C, Init []T; Depth, Panels, ARow, BRow, CRow, InitRow, ADepth int; Next uintptr; NextStep int; " +
		"Fetch, FetchEnd uintptr; FetchStep, FetchWidth, FetchRow, Slab int",
	"Pack[T]": "Dst, Src []T; Depth, Panels, Stride, Pitch int",
	"Convert": "Wide []float32; Stored []byte; Rows, Cols, WideStride, StoredStride, Ahead int",
}

const (
	bundleWidth = 4
	drainStep   = 4
	gemmRows    = 6
	gemmUnroll  = 4
	fetchPeriod = 256 // as simd.FetchPeriod
)

// layout says which way a tile's lines run, and how Out is written.
type layout string

const (
	alongRows   layout = "Rows"
	downColumns layout = "Columns"
	streamRows  layout = "Stream"
)

// storage is a format that converts to float32.
type storage struct {
	name  string
	bytes int
}

var (
	asFloat16  = storage{"Float16", 2}
	asBFloat16 = storage{"BFloat16", 2}
	asFloat32  = storage{"Float32", 4}
	asFloat64  = storage{"Float64", 8}
	asUint8    = storage{"Uint8", 1}
)

// halfFields are the fields of a tile that are stored in a half type, if any.
type halfFields struct {
	names []string
	storage
}

func (h halfFields) has(field string) bool { return slices.Contains(h.names, field) }

// emitter writes the routines of one target. V is what its formulas compute on.
type emitter[V any] interface {
	// function begins a function of a pointer to a struct, since a copy would wait for every pending store.
	function(name, fields string)
	finish()
	text() ([]byte, error)

	line(k lineKernel[V], l layout, half halfFields)
	drain()
	convert(s storage, loads bool)
	product(rows int, form productForm, s storage)
	dots(rows int, s storage)
	stripStep(s storage) int
	packStrip(s storage)
	pack(width int, s storage)
	packTransposed(width int)
}

// catalogue has an emitter write every routine, and declares them in Go.
type catalogue[V any] struct {
	target
	emitter[V]
	decls *bytes.Buffer
}

var typeParameter = regexp.MustCompile(`\bT\b`)

func (c catalogue[V]) routine(name, argument string, body func()) string {
	name = c.name() + name
	fmt.Fprintf(c.decls, "\n//go:noescape\nfunc %s(t *%s)\n", name, typeParameter.ReplaceAllString(argument, c.elem.name))
	c.function(name, typeParameter.ReplaceAllString(argumentFields[argument], c.elem.name))
	body()
	c.finish()
	return name
}

func (c catalogue[V]) write() {
	var set strings.Builder
	for _, k := range lineKernels[V]() {
		fmt.Fprintf(&set, "%s: Kernel[%s]{%s},\n", k.name, c.elem.name, c.variants(k))
	}
	fmt.Fprintf(&set, "Functions: %s,\n", c.functions())
	fmt.Fprintf(&set, "Drain: %s,\nGEMM: %s,\n}\n", c.routine("Drain", "Drain[T]", c.drain), c.gemm())
	if c.elem.bytes == 4 {
		fmt.Fprintf(&set, "\nvar %sCodecs = %s\n", c.isa.name, c.codecs())
	}
	fmt.Fprintf(c.decls, "\nvar %s = Set[%s]{\n%s", c.name(), c.elem.name, &set)
}

func (c catalogue[V]) variants(k lineKernel[V]) string {
	variant := func(l layout, half halfFields) string {
		return c.routine(k.name+string(l)+half.name+strings.Join(half.names, ""), "Tile[T]", func() { c.line(k, l, half) })
	}
	fields := fmt.Sprintf("Rows: %s, Columns: %s", variant(alongRows, halfFields{}), variant(downColumns, halfFields{}))
	if k.streams && c.isa != neon {
		fields += ", Stream: " + variant(streamRows, halfFields{})
	}
	if k.halves == nil || c.elem.bytes != 4 {
		return fields
	}
	for _, s := range []storage{asFloat16, asBFloat16} {
		var halves []string
		for _, list := range k.halves {
			names := strings.Fields(list)
			halves = append(halves, "Half"+strings.Join(names, "|Half")+": "+variant(alongRows, halfFields{names, s}))
		}
		fields += fmt.Sprintf(",\n%s: HalfKernels[float32]{%s}", s.name, strings.Join(halves, ", "))
	}
	return fields
}

func (c catalogue[V]) codecs() string {
	var fields strings.Builder
	for _, s := range []storage{asFloat16, asBFloat16, asFloat32, asFloat64, asUint8} {
		fmt.Fprintf(&fields, "%s: Codec{Load: %s", s.name, c.routine("From"+s.name, "Convert", func() { c.convert(s, true) }))
		if s != asUint8 {
			fmt.Fprintf(&fields, ", Store: %s", c.routine("To"+s.name, "Convert", func() { c.convert(s, false) }))
		}
		fields.WriteString("},\n")
	}
	return fmt.Sprintf("Codecs{\nShortest: %d,\n%s}", c.lanes(), &fields)
}
