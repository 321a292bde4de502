package formulatest

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

func oneOf[E any](r *rand.Rand, choices ...E) E { return choices[r.IntN(len(choices))] }

// offsets lists where the elements of a layout lie.
func offsets(l kernel.Layout, n int) []int {
	if l.Packed() {
		l = kernel.Layout{Shape: []int{n}, Strides: []int{1}}
	}
	all := []int{0}
	for axis, size := range l.Shape {
		next := make([]int, 0, len(all)*size)
		for _, start := range all {
			for i := range size {
				next = append(next, start+i*l.Strides[axis])
			}
		}
		all = next
	}
	return all
}

// randomLayout is packed, or a view that may be broadcast, sliced and transposed. It needs at most 4n + 64 elements.
func randomLayout(r *rand.Rand, shape []int) kernel.Layout {
	if r.IntN(3) == 0 {
		return kernel.Layout{}
	}
	l := kernel.Layout{Shape: shape, Strides: make([]int, len(shape))}
	order := r.Perm(len(shape))
	if r.IntN(4) > 0 {
		slices.Sort(order)
	}
	stride, gap := oneOf(r, 1, 1, 1, 1, 2), oneOf(r, 0, 0, 1, 8)
	for _, axis := range slices.Backward(order) {
		if r.IntN(3) > 0 {
			l.Strides[axis] = stride
			stride, gap = stride*(shape[axis]+min(gap, shape[axis])), 0
		}
	}
	return l
}

// randomOperands gives c some inputs and an output for each result, which may be an input.
func randomOperands(r *rand.Rand, c *kernel.Map, inputs int, shape []int, types []kernel.Type) *arena {
	n := kernel.Product(shape)
	a := newArena(4*inputs+len(c.Results), n+16)
	skip := func() int { return oneOf(r, 0, 0, 0, r.IntN(8)) }
	var spare []kernel.Buffer
	for range inputs {
		l := randomLayout(r, shape)
		in := a.buffer(oneOf(r, types...), slices.Max(offsets(l, n))+1, skip())
		for i := range in.Len {
			in.SetFloat(i, float64(r.IntN(4)/3)*r.NormFloat64()+float64(r.IntN(5)-1))
		}
		c.In, c.Layouts = append(c.In, in), append(c.Layouts, l)
		if l.Packed() {
			spare = append(spare, in)
		}
	}
	for range c.Results {
		if len(spare) > 0 && r.IntN(2) == 0 {
			c.Out, spare = append(c.Out, spare[0]), spare[1:]
		} else {
			c.Out = append(c.Out, a.buffer(oneOf(r, types...), n, skip()))
		}
	}
	return a
}

// checkChain holds c to the bits of its terms, each applied by itself to packed arguments.
func checkChain(b backend, a *arena, c kernel.Map) {
	b.Helper()
	n, computed := c.Out[0].Len, c.Out[0].Type.Compute()
	values := make([][]float64, len(c.Terms))
	for i, t := range c.Terms {
		switch t.Kind {
		case kernel.InputTerm:
			for _, offset := range offsets(c.Layouts[t.Func], n) {
				values[i] = append(values[i], c.In[t.Func].Float(offset))
			}
		case kernel.ConstantTerm:
			values[i] = rounded(computed, slices.Repeat([]float64{t.Value}, n))
		default:
			args := [][]float64{values[t.Args[0]], values[t.Args[1]], values[t.Args[2]]}
			values[i] = b.apply(computed, t, args[:t.Arity()]...)
		}
	}
	b.run(a, c)
	for i, out := range c.Out {
		for j, want := range rounded(out.Type, values[c.Results[i]]) {
			if got := out.Float(j); !same(got, want) {
				b.Fatalf("element %d of output %d is %v; want %v: %+v", j, i, got, want, c)
			}
		}
	}
}

func randomTypes(r *rand.Rand) []kernel.Type {
	return oneOf(r, []kernel.Type{kernel.Float32}, []kernel.Type{kernel.Float64}, []kernel.Type{kernel.Float16},
		[]kernel.Type{kernel.BFloat16}, []kernel.Type{kernel.Float32, kernel.Float16, kernel.BFloat16})
}

func randomFormula(r *rand.Rand, inputs int, types []kernel.Type) (f kernel.Formula) {
	hasHalves := types[len(types)-1].IsHalf()
	var choices []kernel.Term
	for _, function := range functions() {
		// The sign of a computed NaN is not defined, and for a half type the GPU takes a shorter fit of GELU.
		if function.name == "Sign" || hasHalves && (function.name == "GELU" || function.name == "GELUGrad") {
			continue
		}
		choices = append(choices, function.term)
	}
	choices = append(choices, slices.Repeat([]kernel.Term{binary(kernel.Add, 0, 0), binary(kernel.Mul, 0, 0), {Kind: kernel.SelectTerm}}, 6)...)
	if hasHalves {
		choices = append(choices, kernel.Term{Kind: kernel.RoundTerm, Func: int(kernel.Float16)}, kernel.Term{Kind: kernel.RoundTerm, Func: int(kernel.BFloat16)})
	}
	f.Terms = []kernel.Term{constant(oneOf(r, 0, 0.1, 2, math.Copysign(0, -1)))}
	for i := range inputs {
		f.Terms = append(f.Terms, input(i))
	}
	for range r.IntN(10) {
		t := oneOf(r, choices...)
		for i := range t.Arity() {
			t.Args[i] = oneOf(r, len(f.Terms)-1, r.IntN(len(f.Terms)), r.IntN(len(f.Terms)))
		}
		f.Terms = append(f.Terms, t)
	}
	f.Results = []int{len(f.Terms) - 1}
	for range r.IntN(3) {
		f.Results = append(f.Results, r.IntN(len(f.Terms)))
	}
	return f
}

func TestAChainHasTheBitsOfItsTerms(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	onEach(t, func(b backend) {
		r, cases := rand.New(rand.NewPCG(1, 2)), 400
		if b.gpu != nil { // each needs compiling
			cases = 100
		}
		for range cases {
			shape := []int{oneOf(r, 1, 2, 5), oneOf(r, 1, 3, 8), oneOf(r, 1, 2, 3, 7, 8, 16, 17, 40, 64, 255, 256, 257, 768)}
			if r.IntN(10) == 0 {
				shape = oneOf(r, []int{3, 7, 2049}, []int{700, 2, 24}, []int{4, 3000, 3}, []int{2, 150, 130})
			}
			inputs, types := r.IntN(5), randomTypes(r)
			c := kernel.Map{Formula: randomFormula(r, inputs, types)}
			checkChain(b, randomOperands(r, &c, inputs, shape, types), c)
		}
	})
}

// checkMulAdd runs x·y + x on small integers, for which it is exact in every type.
func checkMulAdd(b backend, stored kernel.Type, n, skip int, l kernel.Layout) {
	b.Helper()
	a := newArena(3, n)
	c := kernel.Map{
		Formula: kernel.Formula{Terms: []kernel.Term{input(0), input(1), binary(kernel.Mul, 0, 1), binary(kernel.Add, 2, 0)}, Results: []int{3}},
		Layouts: []kernel.Layout{{}, l},
		In:      []kernel.Buffer{a.buffer(stored, n, skip), a.buffer(stored, n, skip/2)},
		Out:     []kernel.Buffer{a.buffer(stored, n, skip)},
	}
	for i := range n {
		c.In[0].SetFloat(i, float64(i%13))
		c.In[1].SetFloat(i, float64(i%17))
	}
	b.run(a, c)
	for i, offset := range offsets(l, n) {
		got, want := c.Out[0].Float(i), float64(i%13*(offset%17+1))
		if got != want {
			b.Fatalf("element %d of %d in %v, from %d, with layout %v, is %v; want %v", i, n, stored, skip, l, got, want)
		}
	}
}

func TestEveryLengthAndAlignment(t *testing.T) {
	onEach(t, func(b backend) {
		for _, stored := range floatTypes {
			for n := 1; n <= 70; n++ {
				for skip := range 8 {
					checkMulAdd(b, stored, n, skip, kernel.Layout{})
				}
			}
			for n := 128; n <= 4224; n += 128 {
				for past := -1; past <= 1; past++ {
					checkMulAdd(b, stored, n+past, 0, kernel.Layout{})
				}
			}
		}
	})
}

func TestLongRuns(t *testing.T) {
	onEach(t, func(b backend) {
		rows := 101
		if b.gpu != nil { // enough for a thread to take several groups
			rows = 2801
		}
		for _, stored := range floatTypes {
			checkMulAdd(b, stored, rows*768+3, 1, kernel.Layout{})
			checkMulAdd(b, stored, rows*768+3, 0, kernel.Layout{Shape: []int{rows*768 + 3}, Strides: []int{0}})
			checkMulAdd(b, stored, rows*768, 0, kernel.Layout{Shape: []int{rows, 768}, Strides: []int{0, 1}})
			checkMulAdd(b, stored, rows*768, 0, kernel.Layout{Shape: []int{rows * 32, 24}, Strides: []int{1, 0}})
		}
	})
}

func biasedGELU(stored kernel.Type, rows, cols int) kernel.Map {
	n := rows * cols
	return kernel.Map{
		Formula: kernel.Formula{Terms: []kernel.Term{input(0), input(1), binary(kernel.Add, 0, 1), activation(kernel.GELU, 2)}, Results: []int{3}},
		Layouts: []kernel.Layout{{}, {Shape: []int{rows, cols}, Strides: []int{0, 1}}},
		In:      []kernel.Buffer{kernel.NewHost(stored, n), kernel.NewHost(stored, cols)},
		Out:     []kernel.Buffer{kernel.NewHost(stored, n)},
	}
}

func TestATaskReadsItsInputsAnewAndAllocatesNothing(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	c := biasedGELU(kernel.BFloat16, 2000, 24)
	task, err := cpu.Backend{}.Prepare("test", c)
	require.NoError(t, err)
	for i, isa := range simd.Available() {
		restore := cpu.Force(isa)
		c.In[1].SetFloat(23, float64(20+i))
		require.NoError(t, task())
		restore()
		require.Equal(t, float64(20+i), c.Out[0].Float(c.Out[0].Len-1))
	}
	// testing.AllocsPerRun would leave one worker. The runtime allocates a little for itself.
	const runs = 300
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range runs {
		err = task()
	}
	runtime.ReadMemStats(&after)
	require.NoError(t, err)
	require.Zero(t, (after.Mallocs-before.Mallocs)/runs)
}

func TestABrokenContractIsAnError(t *testing.T) {
	for want, spoil := range map[string]func(c *kernel.Map){
		"a formula of 1 results has 0 outputs":                                  func(c *kernel.Map) { c.Out = nil },
		"term 2 of a formula in float32 is not valid":                           func(c *kernel.Map) { c.Terms[2].Args[1] = 2 },
		"term 3 of a formula in float32 is not valid":                           func(c *kernel.Map) { c.Terms[3].Func = 9 },
		"output 0 of a formula receives term 4 of 4":                            func(c *kernel.Map) { c.Results[0] = 4 },
		"input 1 of a formula in float32 has type float64":                      func(c *kernel.Map) { c.In[1] = kernel.NewHost(kernel.Float64, 3) },
		"input 1 of a formula has 2 elements, and its layout needs 3":           func(c *kernel.Map) { c.In[1].Len = 2 },
		"input 1 of a formula has shape [2 2] and strides [0 1] for 6 elements": func(c *kernel.Map) { c.Layouts[1].Shape[1] = 2 },
		"input 1 of a formula overlaps output 0, and not element for element":   func(c *kernel.Map) { c.In[1] = c.Out[0] },
	} {
		c := biasedGELU(kernel.Float32, 2, 3)
		spoil(&c)
		require.ErrorContains(t, cpu.Backend{}.Run("test", c), want)
	}
}

func TestMoreElementsThanThirtyTwoBitsCount(t *testing.T) {
	gpu, err := openGPU()
	if err != nil {
		t.Skip(err)
	}
	const rows, cols = 1<<22 + 1, 1032
	require.NoError(t, gpu.Use(func() error {
		var buffers []kernel.Buffer
		for _, n := range []int{rows, cols, rows * cols} {
			b, err := gpu.Alloc(kernel.Float16, n)
			if err != nil {
				t.Skip(err)
			}
			defer func() { require.NoError(t, gpu.Free(b)) }()
			buffers = append(buffers, b)
		}
		for _, b := range buffers[:2] {
			host := kernel.NewHost(b.Type, b.Len)
			for i := range b.Len {
				host.SetFloat(i, float64(i%997))
			}
			require.NoError(t, gpu.Upload(b, host))
		}
		require.NoError(t, gpu.Run("test", kernel.Map{
			Formula: kernel.Formula{Terms: []kernel.Term{input(0), input(1), binary(kernel.Add, 0, 1)}, Results: []int{2}},
			Layouts: []kernel.Layout{{Shape: []int{rows, cols}, Strides: []int{1, 0}}, {Shape: []int{rows, cols}, Strides: []int{0, 1}}},
			In:      buffers[:2], Out: buffers[2:],
		}))
		got := kernel.NewHost(kernel.Float16, cols)
		for _, row := range []int{0, 1 << 31 / cols, 1 << 32 / cols, rows - 1} {
			require.NoError(t, gpu.Download(got, buffers[2].Slice(row*cols, cols)))
			for col, v := range valuesOf(got) {
				require.Equal(t, float64(row%997+col%997), v, "row %d, column %d", row, col)
			}
		}
		return gpu.Sync()
	}))
}

// On the CPU, these have microkernels of their own for whole vectors.
func TestALoneActivationInAHalfTypeAtEveryLength(t *testing.T) {
	onEach(t, func(b backend) {
		x := make([]float64, 300)
		for i := range x {
			x[i] = float64(i-40) / 32
		}
		for _, half := range []kernel.Type{kernel.Float16, kernel.BFloat16} {
			for _, term := range []kernel.Term{activation(kernel.GELU), activation(kernel.GELUGrad), activation(kernel.SwiGLU)} {
				var want []float64
				for n := len(x); n > 0; n-- {
					got := b.apply(half, term, slices.Repeat([][]float64{x[:n]}, term.Arity())...)
					if want == nil {
						want = got
					}
					require.True(b, slices.Equal(want[:n], got), "%d elements of %+v in %v", n, term, half)
				}
			}
		}
	})
}
