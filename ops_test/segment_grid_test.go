package ops_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/ops/half"
)

// The grid's weights run to 32 GiB, too much to upload for each case. So it calls
// the back end itself, on operands that repeat one pattern, and checks samples.

const gridPeriod = 100_003

// gridBench is a device with the pattern in its memory.
type gridBench struct {
	kernel.Device
	pattern       []float64
	data, results kernel.Buffer
}

func (g *gridBench) load(elements, results int) (err error) {
	host := packed(randomValue(seeded(1), half.Float16, 1, gridPeriod))
	g.pattern = floatsIn(host)
	if g.data, err = g.Alloc(kernel.Float16, elements); err != nil {
		return err
	}
	err = g.Upload(g.data.Slice(0, gridPeriod), host)
	for done := gridPeriod; done < elements && err == nil; done *= 2 {
		n := min(done, elements-done)
		err = g.Run("", kernel.Copy{Src: g.data.Slice(0, n), Dst: g.data.Slice(done, n)})
	}
	if err == nil {
		g.results, err = g.Alloc(kernel.Float16, results)
	}
	return err
}

// Where the operands begin in the pattern.
const gridX, gridDY, gridW = 8, 4096, 0

func (g *gridBench) at(i int) float64 { return g.pattern[i%gridPeriod] }

func (g *gridBench) upload(t *testing.T, values []int) kernel.Buffer {
	t.Helper()
	b := get(g.Alloc(kernel.Int64, len(values)))
	require.NoError(t, g.Upload(b, packed(labelsOf(values, len(values)))))
	return b
}

// check runs a call over poisoned results, and compares some columns of some of their rows.
func (g *gridBench) check(t *testing.T, r *rand.Rand, call kernel.Call, size, width int, rows []int, want func(row, column int) float64) {
	t.Helper()
	require.NoError(t, errors.Join(g.Run("", kernel.Fill{Dst: g.results.Slice(0, size), Value: nan}), g.Run("", call), g.Sync()))
	host := kernel.NewHost(kernel.Float16, width)
	for _, row := range rows {
		require.NoError(t, g.Download(host, g.results.Slice(row*width, width)))
		for _, column := range []int{0, r.IntN(width), r.IntN(width), width - 1} {
			if got, want := host.Float(column), want(row, column); !(math.Abs(got-want) <= 1e-3+1e-3*math.Abs(want)) {
				require.Failf(t, "out of tolerance", "%T, row %d, column %d: got %v, want %v", call, row, column, got, want)
			}
		}
	}
}

func (g *gridBench) run(t *testing.T, c segmentCase, generation int) {
	t.Helper()
	r, rows, each, size := seeded(c.in+c.out), c.rows(), c.lengths[0], c.in*c.out
	s := kernel.Segments{Rows: rows, Weights: c.weights, Bounds: g.upload(t, c.lengths), SegmentTuning: kernel.SegmentTuning{Generation: generation, ScratchLimit: 32 << 20}}
	defer func() { require.NoError(t, g.Free(s.Bounds)) }()
	if c.indices != nil {
		s.Indices = g.upload(t, c.indices)
		defer func() { require.NoError(t, g.Free(s.Indices)) }()
	}
	x, dy, w := g.data.Slice(gridX, rows*c.in), g.data.Slice(gridDY, rows*c.out), g.data.Slice(gridW, c.weights*size)
	down, across := c.out, 1
	if c.columnMajor {
		down, across = 1, c.in
	}
	dot := func(n, a, aStep, b, bStep int) (sum float64) {
		for k := range n {
			sum += g.at(a+k*aStep) * g.at(b+k*bStep)
		}
		return sum
	}
	sample := append(mappedInts(24, func(int) int { return r.IntN(rows) }), 0, each-1, rows-each, rows-1)
	g.check(t, r, kernel.SegmentMatMul{Segments: s, K: c.in, N: c.out, TransW: c.columnMajor, X: x, W: w, Y: g.results.Slice(0, rows*c.out)},
		rows*c.out, c.out, sample, func(row, j int) float64 {
			return dot(c.in, gridX+row*c.in, 1, gridW+c.weightOf(row/each)*size+j*across, down)
		})
	if w.Len > g.results.Len {
		return
	}
	g.check(t, r, kernel.SegmentMatMul{Segments: s, K: c.out, N: c.in, TransW: !c.columnMajor, X: dy, W: w, Y: g.results.Slice(0, rows*c.in)},
		rows*c.in, c.in, sample, func(row, i int) float64 {
			return dot(c.out, gridDY+row*c.out, 1, gridW+c.weightOf(row/each)*size+i*down, across)
		})

	grad, left, right := kernel.SegmentWeightGrad{Segments: s, K: c.in, N: c.out, A: x, B: dy, DW: g.results.Slice(0, w.Len)}, gridX, gridDY
	if c.columnMajor {
		grad.K, grad.N, grad.A, grad.B, left, right = c.out, c.in, dy, x, gridDY, gridX
	}
	sample = append(mappedInts(24, func(int) int { return c.weightOf(r.IntN(len(c.lengths)))*grad.K + r.IntN(grad.K) }), 0, r.IntN(c.weights*grad.K), c.weights*grad.K-1)
	g.check(t, r, grad, w.Len, grad.N, sample, func(row, j int) (sum float64) {
		for segment := range c.lengths {
			if c.weightOf(segment) == row/grad.K {
				sum += dot(each, left+segment*each*grad.K+row%grad.K, grad.K, right+segment*each*grad.N+j, grad.N)
			}
		}
		return sum
	})
}

func gridOfSegments() (cases []segmentCase) {
	sizes, r := []int{128, 1024, 4096}, seeded(1)
	for i := range 3 * 3 * 3 * 3 * 2 * 2 {
		count, each := []int{1, 77, 199}[i%3], []int{3, 10, 99}[i/3%3]
		c := segmentCase{lengths: mappedInts(count, func(int) int { return each }), weights: count, in: sizes[i/9%3], out: sizes[i/27%3], columnMajor: i/81%2 == 1}
		if i/162 == 1 {
			c.weights, c.indices = 1024, mappedInts(count, func(int) int { return r.IntN(1024) })
		}
		if c.rows() <= 8192 {
			cases = append(cases, c)
		}
	}
	return cases
}

func TestSegmentGrid(t *testing.T) {
	heavy(t)
	onEach(t, fastest(), func(t *testing.T, b backend) {
		g, generations := &gridBench{Device: newSimulator()}, []int{0}
		weights, results, flops := 1<<24+1<<20, 1<<24+1<<20, 1<<28
		if *large {
			weights, results, flops = 1<<30, 1<<30, 1<<34
		}
		if b.isa == nil {
			if !*large || !isHopper(t) {
				t.Skip("needs -large, and an H100 with 45 GiB free")
			}
			g.Device, generations, weights, results, flops = rawGPU(t).Device, []int{8, 9}, 1<<34, 1<<32, math.MaxInt
		}
		require.NoError(t, g.Use(func() error {
			require.NoError(t, g.load(weights, results))
			for _, c := range gridOfSegments() {
				if c.weights*c.in*c.out > weights || c.rows()*c.in*c.out > flops {
					continue
				}
				for _, generation := range generations {
					t.Log(fmt.Sprint("sm", generation, "0"), len(c.lengths), c.lengths[0], c.weightShape(), c.columnMajor)
					g.run(t, c, generation)
				}
			}
			return errors.Join(g.Free(g.data), g.Free(g.results))
		}))
	})
}
