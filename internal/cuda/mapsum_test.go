package cuda

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// biasedGELUGrad has three outputs: x plus a bias, GELU's gradient there, and that squared.
func biasedGELUGrad(x, bias kernel.Buffer, outputs ...kernel.Buffer) kernel.Map {
	return kernel.Map{
		Formula: kernel.Formula{Results: []int{2, 3, 4}, Terms: []kernel.Term{
			{Func: 0}, {Func: 1}, {Kind: kernel.BinaryTerm, Func: int(kernel.Add), Args: [3]int{0, 1}},
			{Kind: kernel.ActivationTerm, Func: int(kernel.GELUGrad), Args: [3]int{2, 0}},
			{Kind: kernel.BinaryTerm, Func: int(kernel.Mul), Args: [3]int{3, 3}},
		}},
		Layouts: []kernel.Layout{{}, {Shape: []int{x.Len / bias.Len, bias.Len}, Strides: []int{0, 1}}},
		In:      []kernel.Buffer{x, bias}, Out: outputs,
	}
}

func TestKernelsThatSumAssemble(t *testing.T) {
	ptxas, err := exec.LookPath(cmp.Or(os.Getenv("PTXAS"), "ptxas"))
	if err != nil {
		t.Skip("no ptxas on the path or in PTXAS")
	}
	for stored, n := range map[kernel.Type]int{kernel.BFloat16: 1 << 20, kernel.Float16: 1 << 32, kernel.Float64: 1 << 10} {
		x := kernel.Buffer{Type: stored, Len: n}
		plan := planFormula(biasedGELUGrad(x, x.Slice(0, 512), x, x, x))
		plan.unroll = 2
		text, err := printMapAndSum(plan, []int{0, 2})
		require.NoError(t, err)
		path := filepath.Join(t.TempDir(), "sum.ptx")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
		report, err := exec.Command(ptxas, "-arch=sm_90", "-o", path+".cubin", path).CombinedOutput()
		require.NoError(t, err, "%v: %s", stored, report)
	}
}

func TestAMapSumsTheRowsThatItStores(t *testing.T) {
	for _, stored := range floatTypes {
		t.Run(stored.String(), func(t *testing.T) {
			withNormRig(t, func(r normRig) {
				for _, shape := range [][2]int{{1, 520}, {67, 520}, {1777, 520}, {300, 3072}, {100, 64}, {90, 1001}} {
					t.Log(shape)
					n, width := shape[0]*shape[1], shape[1]
					x, bias := r.normal(stored, n), r.normal(stored, width)
					alone := biasedGELUGrad(x, bias, r.poisoned(stored, n), r.poisoned(stored, n), r.poisoned(stored, n))
					c := kernel.MapAndSum{
						Map:  biasedGELUGrad(x, bias, r.poisoned(stored, n), r.poisoned(stored, n), x),
						Sums: []kernel.Buffer{r.poisoned(stored, width), {}, r.poisoned(stored.Compute(), width)},
					}
					r.run(kernel.Sequence{alone, c})
					for i, total := range c.Sums {
						r.requireSum("an output", r.exact(alone.Out[i]), kernel.NewHost(kernel.Float64, n), c.Out[i])
						if !total.Present() {
							continue
						}
						want := c.Reduction(i)
						want.X, want.Y = r.exact(want.X), r.exact(want.Y)
						require.NoError(t, cpu.Backend{}.Run("", want))
						r.near("a sum", width, want.Y, total)
					}
				}
			})
		})
	}
}
