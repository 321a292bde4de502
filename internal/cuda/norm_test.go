package cuda

import (
	"errors"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// normRig runs calls on the GPU, and the same on the CPU in float64.
type normRig struct {
	*testing.T
	d      *Device
	random *rand.Rand
}

func withNormRig(t *testing.T, test func(r normRig)) {
	d, err := Open(0)
	if errors.Is(err, ErrNoDevice) {
		t.Skip("skipping a GPU test:", err)
	}
	require.NoError(t, err)
	defer func() { require.NoError(t, d.Close()) }()
	require.NoError(t, d.Use(func() error {
		test(normRig{t, d, rand.New(rand.NewPCG(1, 2))})
		return d.Sync()
	}))
}

func (r normRig) tensor(t kernel.Type, n int, element func(i int) float64) kernel.Buffer {
	host := kernel.NewHost(t, n)
	for i := range n {
		host.SetFloat(i, element(i))
	}
	b, err := r.d.Alloc(t, n)
	require.NoError(r, err)
	require.NoError(r, r.d.Upload(b, host))
	return b
}

func (r normRig) normal(t kernel.Type, n int) kernel.Buffer {
	return r.tensor(t, n, func(int) float64 { return r.random.NormFloat64() })
}

func (r normRig) poisoned(t kernel.Type, n int) kernel.Buffer {
	return r.tensor(t, n, func(int) float64 { return math.NaN() })
}

// exact brings b to the host, as float64.
func (r normRig) exact(b kernel.Buffer) kernel.Buffer {
	if !b.Present() {
		return b
	}
	host, wide := kernel.NewHost(b.Type, b.Len), kernel.NewHost(kernel.Float64, b.Len)
	require.NoError(r, r.d.Download(host, b))
	for i := range b.Len {
		wide.SetFloat(i, host.Float(i))
	}
	return wide
}

func (r normRig) run(c kernel.Call) { require.NoError(r, r.d.Run("", c)) }

// near compares each row by its length, to within a few roundings of a type.
func (r normRig) near(what string, width int, want, got kernel.Buffer) {
	tolerance := map[kernel.Type]float64{kernel.Float64: 1e-13, kernel.Float32: 2e-6, kernel.Float16: 0x1p-11, kernel.BFloat16: 0x1p-8}[got.Type]
	got = r.exact(got)
	for start := 0; start < want.Len; start += width {
		var difference, length float64
		for i := start; i < start+width; i++ {
			off := got.Float(i) - want.Float(i)
			difference += off * off
			length += want.Float(i) * want.Float(i)
		}
		difference, length = math.Sqrt(difference), math.Sqrt(length)
		require.True(r, difference <= tolerance*length, "row %d of %s is off by %g of %g", start/width, what, difference, length)
	}
}

// requireSum checks that got has the bits of x + y.
func (r normRig) requireSum(what string, x, y kernel.Buffer, got kernel.Buffer) {
	want := kernel.NewHost(got.Type, got.Len)
	got = r.exact(got)
	for i := range got.Len {
		want.SetFloat(i, x.Float(i)+y.Float(i))
		if want.Float(i) != got.Float(i) {
			r.Fatalf("element %d of %s is %g; want %g", i, what, got.Float(i), want.Float(i))
		}
	}
}

func (r normRig) check(c kernel.Norm) {
	t, wide, n := c.X.Type, c.X.Type.Compute(), c.X.Len
	c.Gain, c.Y = r.normal(wide, c.Width), r.poisoned(t, n)
	if c.Centred {
		c.Bias = r.normal(wide, c.Width)
	}
	grad := kernel.NormGrad{Norm: c, DY: r.normal(t, n), DX: r.poisoned(t, n), DGain: r.poisoned(wide, c.Width), DBias: r.poisoned(wide, c.Width)}
	want := grad
	for _, b := range []*kernel.Buffer{&want.X, &want.Gain, &want.Bias, &want.Y, &want.DY, &want.DX, &want.DGain, &want.DBias} {
		*b = r.exact(*b)
	}
	require.NoError(r, cpu.Backend{}.Run("", kernel.Sequence{want.Norm, want}))
	r.run(kernel.Sequence{c, grad})
	r.near("y", c.Width, want.Y, c.Y)
	r.near("dx", c.Width, want.DX, grad.DX)
	r.near("the gain's gradient", c.Width, want.DGain, grad.DGain)
	r.near("the bias's gradient", c.Width, want.DBias, grad.DBias)

	gainOnly := kernel.NormGrad{Norm: c, DY: grad.DY, DGain: r.poisoned(wide, c.Width)}
	r.run(gainOnly)
	r.near("the gain's gradient alone", c.Width, want.DGain, gainOnly.DGain)

	// The fused calls work in place, as they mostly do in a program.
	fused := grad
	fused.Residual, fused.DXSum = r.normal(t, n), r.poisoned([]kernel.Type{t, wide}[c.Rows()%2], c.Width)
	fused.DX = fused.Residual
	residual := r.exact(fused.Residual)
	r.run(fused)
	r.requireSum("dx with the residual's gradient", r.exact(grad.DX), residual, fused.DX)
	require.NoError(r, cpu.Backend{}.Run("", kernel.Reduce{Lines: kernel.Lines{Outer: 1, Length: c.Rows(), Inner: c.Width}, X: r.exact(fused.DX), Y: want.DBias}))
	r.near("the sum of the rows of dx", c.Width, want.DBias, fused.DXSum)

	fused.Addends, fused.Y = [2]kernel.Buffer{c.X, grad.DY}, grad.DX
	r.run(kernel.Sequence{fused.Norm, c})
	r.requireSum("the sum", want.X, want.DY, c.X)
	r.requireSum("the sum's norm", r.exact(c.Y), kernel.NewHost(kernel.Float64, n), fused.Y)
}

var floatTypes = []kernel.Type{kernel.BFloat16, kernel.Float16, kernel.Float32, kernel.Float64}

func TestNormsOfEveryWidth(t *testing.T) {
	for _, stored := range floatTypes {
		t.Run(stored.String(), func(t *testing.T) {
			withNormRig(t, func(r normRig) {
				for _, shape := range [][2]int{
					{9, 7}, {300, 136}, {2200, 256}, {3, 520}, {1700, 768}, {1, 1024}, {1101, 1024}, {37, 1280}, {20, 1600}, {5, 2047},
					{21, 2048}, {9, 3072}, {281, 4096}, {7, 5120}, {3, 8192}, {3, 8200}, {5, 512}, {2, 9001},
				} {
					for _, centred := range []bool{false, true} {
						t.Log(shape, centred)
						r.check(kernel.Norm{Width: shape[1], Centred: centred, Epsilon: 1e-5, X: r.normal(stored, shape[0]*shape[1])})
					}
				}
			})
		})
	}
}

// Teams of one block meet rows that need rescuing at different times.
func TestNormsOfHardRowsAmongEasyOnes(t *testing.T) {
	kinds := []struct{ mean, deviation float64 }{{0, 1}, {0, 1e20}, {1e6, 1e4}, {0, 1e-25}, {1e30, 1e28}, {0, 1e5}, {-50, 1}, {0, 1e-5}, {0, 3e4}}
	for _, stored := range []kernel.Type{kernel.BFloat16, kernel.Float32} {
		withNormRig(t, func(r normRig) {
			for _, width := range []int{100, 768, 1000, 4096} {
				for _, centred := range []bool{false, true} {
					t.Log(stored, width, centred)
					x := r.tensor(stored, 300000/width*width, func(i int) float64 {
						kind := kinds[i/width%len(kinds)]
						return kind.mean + kind.deviation*r.random.NormFloat64()
					})
					r.check(kernel.Norm{Width: width, Centred: centred, X: x})
				}
			}
		})
	}
}

func TestRealModelsRowsAreHeldInRegisters(t *testing.T) {
	for _, most := range []int{len(normKernels), len(normGradKernels)} {
		for _, width := range []int{256, 768, 1024, 1280, 1600, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192} {
			share, ok := shareRow(width, most, kernel.Buffer{Type: kernel.BFloat16})
			require.True(t, ok, width)
			require.LessOrEqual(t, share.vectors, most)
			require.GreaterOrEqual(t, 8*share.team*share.vectors, width)
		}
		for _, b := range []kernel.Buffer{{Type: kernel.BFloat16, Len: 8200}, {Type: kernel.Float32, Len: 1022}, {Type: kernel.Float32, Len: 1024, Device: 8}} {
			_, ok := shareRow(b.Len, most, b)
			require.False(t, ok, b)
		}
	}
}
