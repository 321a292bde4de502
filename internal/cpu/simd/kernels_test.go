//go:build unix

package simd

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

func eachAccelerated(t *testing.T, single func(*testing.T, *Set[float32]), double func(*testing.T, *Set[float64])) {
	t.Helper()
	if len(Available()) == 1 {
		t.Skip("only the portable kernels can run here")
	}
	for _, isa := range Available()[1:] {
		t.Run(isa.Name+"/float32", func(t *testing.T) { debug.SetPanicOnFault(true); single(t, isa.Float32) })
		t.Run(isa.Name+"/float64", func(t *testing.T) { debug.SetPanicOnFault(true); double(t, isa.Float64) })
	}
}

func epsilon[T Float]() float64 {
	if unsafe.Sizeof(T(0)) == 4 {
		return 0x1p-23
	}
	return 0x1p-52
}

// draw gives multiples of 1/16 from low on, so that ties and zeros are common.
func draw[T Float](r *rand.Rand, n int, low float64) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = T(low + float64(r.IntN(33))/16)
	}
	return values
}

func near[T Float](want, got []T, terms int) bool {
	return slices.EqualFunc(want, got, func(w, g T) bool {
		return math.Abs(float64(w-g)) <= 8*epsilon[T]()*(float64(terms)+math.Abs(float64(w)))
	})
}

func TestEveryKernelAtEveryLengthAndAlignment(t *testing.T) {
	eachAccelerated(t, testLineKernels[float32], testLineKernels[float64])
}

func testLineKernels[T Float](t *testing.T, set *Set[T]) {
	var regions [8]guarded
	for i := range regions {
		regions[i] = newGuarded(t, 16<<10)
	}
	portable := reflect.ValueOf(portableSet[T]())
	for field, value := range reflect.ValueOf(*set).Fields() {
		k, ok := value.Interface().(Kernel[T])
		if !ok {
			continue
		}
		want := portable.FieldByName(field.Name).Interface().(Kernel[T])
		compareKernel(t, field.Name+" along rows", &regions, want.Rows, k.Rows)
		compareKernel(t, field.Name+" down columns", &regions, want.Columns, k.Columns)
		compareHalfKernels(t, field.Name, &regions, k)
		if k.Stream != nil {
			compareKernel(t, field.Name+" streaming", &regions, want.Rows, k.Stream)
		}
	}
}

func compareKernel[T Float](t *testing.T, name string, regions *[8]guarded, reference, kernel func(*Tile[T])) {
	t.Helper()
	r := rand.New(rand.NewPCG(1, 2))
	for cols := 1; cols <= 150; cols++ {
		rows, stride := 1+cols%3, cols+cols%5
		size, lines := (rows-1)*stride+cols, rows
		if name[len(name)-len("columns"):] == "columns" {
			lines = cols
		}
		before := Tile[T]{
			X: draw[T](r, size, -1), Y: draw[T](r, size, -1), Z: draw[T](r, size, 0), Out: draw[T](r, size, 5),
			A: draw[T](r, lines, -1), B: draw[T](r, lines, -1), C: draw[T](r, lines, 0), Acc: draw[T](r, lines, -1),
			Rows: rows, Cols: cols, Stride: stride, NextSize: 4, K: 0.75,
		}
		// All on one side of 0, so that padding with 0 would show.
		if low, isExtreme := map[string]float64{"Max ": -3, "Min ": 1}[name[:4]]; isExtreme {
			before.X, before.Acc = draw[T](r, size, low), draw[T](r, lines, low)
		}
		if strings.HasPrefix(name, "MixtureLog") { // of probabilities
			for _, values := range [][]T{before.X, before.Y, before.A, before.B} {
				for i, v := range values {
					values[i] = max(v, -v) / 2
				}
			}
		}
		want := before
		want.Out, want.Acc = slices.Clone(before.Out), slices.Clone(before.Acc)
		reference(&want)
		for _, p := range placements() {
			got := before
			for i, operand := range []*[]T{&got.X, &got.Y, &got.Z, &got.Out, &got.A, &got.B, &got.C, &got.Acc} {
				*operand = place(regions[i], p, *operand)
			}
			kernel(&got)
			if !near(want.Out, got.Out, 1) || !near(want.Acc, got.Acc, size/lines) || !slices.Equal(before.X, got.X) {
				require.Failf(t, "wrong result", "%s, %d×%d at %+v:\nout %v\nwant %v\nacc %v\nwant %v",
					name, rows, cols, p, got.Out, want.Out, got.Acc, want.Acc)
			}
		}
	}
}

// compareHalfKernels holds each variant to the bits that Rows gives between two conversions.
func compareHalfKernels[T Float](t *testing.T, name string, regions *[8]guarded, k Kernel[T]) {
	t.Helper()
	r := rand.New(rand.NewPCG(1, 2))
	for i, variants := range []HalfKernels[T]{k.Float16, k.BFloat16} {
		codec := []Codec{PortableCodecs.Float16, PortableCodecs.BFloat16}[i]
		narrow := func(values []T) []byte {
			c := Convert{Wide: any(values).([]float32), Stored: make([]byte, 2*len(values)), Rows: 1, Cols: len(values)}
			codec.Store(&c)
			return c.Stored
		}
		for index, variant := range variants {
			for cols := HalfStep; variant != nil && cols <= 10*HalfStep; cols += HalfStep {
				const rows = 2
				size := 2*cols + 3
				before := Tile[T]{
					X: draw[T](r, size, -1), Y: draw[T](r, size, -1), Out: draw[T](r, size, 5),
					A: draw[T](r, rows, -1), B: draw[T](r, rows, -1), C: draw[T](r, rows, 0), Acc: draw[T](r, rows, -1),
					Rows: rows, Cols: cols, Stride: cols + 3, K: 0.75,
				}
				want := before
				want.Out, want.Acc = slices.Clone(before.Out), slices.Clone(before.Acc)
				k.Rows(&want)
				for _, p := range placements() {
					got, out := before, []byte(nil)
					got.Acc = slices.Clone(before.Acc)
					for bit, operand := range []*[]T{&got.X, &got.Y, &got.Out} {
						if index>>bit&1 == 0 {
							*operand, out = place(regions[bit], p, *operand), nil
							continue
						}
						out = place(regions[bit], placement{p.atEnd, 2 * p.gap}, narrow(*operand))
						*operand = unsafe.Slice((*T)(unsafe.Pointer(&out[0])), size/2)
					}
					variant(&got)
					require.Equal(t, want.Acc, got.Acc, name)
					require.True(t, out == nil && slices.Equal(want.Out, got.Out) || slices.Equal(narrow(want.Out), out), "%s, variant %d", name, index)
				}
			}
		}
	}
}

func TestExponentialOverItsWholeRange(t *testing.T) {
	eachAccelerated(t, testExponential[float32], testExponential[float64])
}

func testExponential[T Float](t *testing.T, set *Set[T]) {
	lowest := map[uintptr]float64{4: -125, 8: -1021}[unsafe.Sizeof(T(0))]
	x := []T{T(math.NaN()), T(math.Inf(-1)), T(lowest - 30), 0}
	for i := range 100_000 {
		x = append(x, T(lowest*float64(i)/100_000))
	}
	out := make([]T, len(x))
	set.ExpStore.Rows(&Tile[T]{X: x, Out: out, A: []T{0}, Acc: []T{0}, Rows: 1, Cols: len(x), K: 1})
	require.Equal(t, "[NaN 0 0 1]", fmt.Sprint(out[:4]))
	for i := 4; i < len(x); i++ {
		if want := math.Exp2(float64(x[i])); math.Abs(float64(out[i])/want-1) > 2*epsilon[T]() {
			require.Failf(t, "inaccurate", "2^%v is %v; want %v", x[i], out[i], want)
		}
	}
}

func TestDrain(t *testing.T) { eachAccelerated(t, testDrain[float32], testDrain[float64]) }

func testDrain[T Float](t *testing.T, set *Set[T]) {
	r, totals, acc := rand.New(rand.NewPCG(1, 2)), newGuarded(t, 1024), newGuarded(t, 1024)
	for n := 1; n < 40; n++ {
		padded := (n + DrainStep - 1) / DrainStep * DrainStep
		want := Drain[T]{draw[float64](r, padded, 1e10), draw[T](r, padded, -1), n}
		got := Drain[T]{place(totals, placement{atEnd: true}, want.Totals), place(acc, placement{atEnd: true}, want.Acc), n}
		drain(&want)
		set.Drain(&got)
		require.Equal(t, want.Totals[:n], got.Totals[:n])
		require.Equal(t, make([]T, n), got.Acc[:n])
	}
}

func TestActivationsAtTheInfinities(t *testing.T) {
	eachAccelerated(t, testActivationLimits[float32], testActivationLimits[float64])
}

func testActivationLimits[T Float](t *testing.T, set *Set[T]) {
	const repeats = 23 // so that each value visits whole vectors and a ragged end
	inf, nan := T(math.Inf(1)), T(math.NaN())
	x := slices.Repeat([]T{-inf, -3e38, 3e38, inf, nan}, repeats)
	ones, values, slopes := slices.Repeat([]T{1}, len(x)), []T{0, 0, 3e38, inf, nan}, []T{0, 0, 1, 1, nan}
	for k, want := range map[*Kernel[T]][]T{&set.GELU: values, &set.SwiGLU: values, &set.GELUGrad: slopes, &set.SwiGLUGrad: slopes} {
		out := make([]T, len(x))
		k.Rows(&Tile[T]{X: x, Y: ones, Z: ones, Out: out, Rows: 1, Cols: len(x)})
		require.Zero(t, slices.Compare(slices.Repeat(want, repeats), out), "got %v", out)
	}
}
