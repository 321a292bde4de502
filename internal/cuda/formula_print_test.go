package cuda

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// chainOf applies some terms in turn, each to the one before and to the second input.
func chainOf(stored kernel.Type, n int, second kernel.Layout, terms ...kernel.Term) kernel.Map {
	c := kernel.Map{Layouts: []kernel.Layout{{}, second}}
	c.Terms = []kernel.Term{{Func: 1}, {Func: 0}}
	for _, t := range terms {
		t.Args[0] = len(c.Terms) - 1
		c.Terms = append(c.Terms, t)
	}
	c.Results = []int{len(c.Terms) - 1}
	c.In = []kernel.Buffer{{Type: stored, Len: n, Device: 1 << 40}, {Type: stored, Len: 2 * n, Device: 2 << 40}}
	c.Out = []kernel.Buffer{{Type: stored, Len: n, Device: 3 << 40}}
	return c
}

var sumTerm = kernel.Term{Kind: kernel.BinaryTerm, Func: int(kernel.Add)}

func printed(t *testing.T, c kernel.Map) string {
	t.Helper()
	require.NoError(t, c.Check())
	text, err := printFormula(planFormula(c))
	require.NoError(t, err)
	return text
}

func TestPrintedKernelsAssemble(t *testing.T) {
	ptxas, err := exec.LookPath(cmp.Or(os.Getenv("PTXAS"), "ptxas"))
	if err != nil {
		t.Skip("no ptxas on the path or in PTXAS")
	}
	every := []kernel.Term{{Kind: kernel.ConstantTerm, Value: 2}, {Kind: kernel.SelectTerm}}
	for kind, last := range map[kernel.TermKind]int{
		kernel.UnaryTerm: int(kernel.Softplus), kernel.BinaryTerm: int(kernel.Minimum), kernel.ActivationTerm: int(kernel.SwiGLUGrad),
	} {
		for f := range last + 1 {
			every = append(every, kernel.Term{Kind: kind, Func: f})
		}
	}
	gelu := kernel.Term{Kind: kernel.ActivationTerm, Func: int(kernel.GELU)}
	for _, stored := range []kernel.Type{kernel.Float32, kernel.Float64, kernel.Float16, kernel.BFloat16} {
		biased := []kernel.Term{sumTerm, gelu}
		if stored.IsHalf() {
			biased = slices.Insert(biased, 1, kernel.Term{Kind: kernel.RoundTerm, Func: int(stored)})
		}
		cases := map[string]kernel.Map{
			"bias":   chainOf(stored, 4096*768, kernel.Layout{Shape: []int{4096, 768}, Strides: []int{0, 1}}, biased...),
			"ragged": chainOf(stored, 5*7*9, kernel.Layout{Shape: []int{5, 7, 9}, Strides: []int{1, 0, 5}}, sumTerm),
			"huge":   chainOf(stored, 24<<28, kernel.Layout{Shape: []int{1 << 28, 24}, Strides: []int{1, 0}}, sumTerm),
		}
		if !stored.IsHalf() {
			c := chainOf(stored, 1, kernel.Layout{}, every...)
			c.Out[0].Device += uint64(stored.Size()) // for one lane, which assembles faster
			cases["every"] = c
		}
		for name, c := range cases {
			path := filepath.Join(t.TempDir(), fmt.Sprintf("%s_%v.ptx", name, stored))
			require.NoError(t, os.WriteFile(path, []byte(printed(t, c)), 0o644))
			report, err := exec.Command(ptxas, "-v", "-arch=sm_90", "-o", path+".cubin", path).CombinedOutput()
			require.NoError(t, err, "%s in %v: %s", name, stored, report)
			if name != "every" { // sine and cosine keep an array for large arguments
				require.Contains(t, string(report), " 0 bytes stack frame", "%s in %v", name, stored)
			}
		}
	}
}

func TestARowBroadcastIsReadInWholeVectors(t *testing.T) {
	text := printed(t, chainOf(kernel.BFloat16, 64*768, kernel.Layout{Shape: []int{64, 768}, Strides: []int{0, 1}}, sumTerm))
	require.Contains(t, text, "st.global.v4.b32")
	require.NotRegexp(t, `global\.(v2|b)`, text)
	require.NotRegexp(t, `(add|mul)\.f32`, text)
}

func TestPlansShareAKeyOnlyIfTheyShareAKernel(t *testing.T) {
	texts, plans := map[string]string{}, 0
	for _, stored := range []kernel.Type{kernel.Float32, kernel.Float16} {
		for _, shape := range [][]int{{3, 5}, {7, 5}, {3, 8}, {6, 8}, {3, 16}, {1 << 20, 8}, {1 << 30, 8}} {
			for _, strides := range [][]int{{shape[1], 1}, {shape[1] + 2, 1}, {0, 1}, {1, 0}, {0, 0}, {1, shape[0]}} {
				for skip := range uint64(3) {
					c := chainOf(stored, kernel.Product(shape), kernel.Layout{Shape: shape, Strides: strides}, sumTerm)
					c.In[1].Device += 4 * skip
					key, text := planFormula(c).key(), printed(t, c)
					require.Equal(t, cmp.Or(texts[key], text), text)
					texts[key] = text
					plans++
				}
			}
		}
	}
	require.Less(t, len(texts), plans/2)
}

func TestReciprocalsDivideExactly(t *testing.T) {
	for _, d := range []uint64{2, 3, 7, 24, 768, 1024, 1025, 50257, 1<<30 + 1, math.MaxInt32 - 1, 1<<40 + 1} {
		for _, most := range []uint64{math.MaxInt32, math.MaxInt64} {
			if d > most {
				continue
			}
			multiplier, shift := reciprocalOf(int(d), most > math.MaxInt32)
			for _, x := range []uint64{0, d - 1, d, most/d*d - 1, most / d * d, most} {
				high, _ := bits.Mul64(x, multiplier)
				if most == math.MaxInt32 {
					high = x * uint64(uint32(multiplier)) >> 32
				}
				require.Equal(t, x/d, high>>shift, "%d / %d", x, d)
			}
		}
	}
}
