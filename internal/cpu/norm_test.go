package cpu

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestPreparedNormsAndSumsAllocateNothing(t *testing.T) {
	const rows, width = 300, 768
	for _, stored := range []kernel.Type{kernel.BFloat16, kernel.Float32} {
		matrix := func() kernel.Buffer { return kernel.NewHost(stored, rows*width) }
		row := func() kernel.Buffer { return kernel.NewHost(kernel.Float32, width) }
		norm := kernel.Norm{
			Width: width, Centred: true, Epsilon: 1e-5,
			X: matrix(), Gain: row(), Bias: row(), Y: matrix(), Addends: [2]kernel.Buffer{matrix(), matrix()},
		}
		biased := kernel.Map{
			Formula: kernel.Formula{Terms: []kernel.Term{{Func: 0}, {Func: 1}, {Kind: kernel.BinaryTerm, Args: [3]int{0, 1}}}, Results: []int{2}},
			Layouts: []kernel.Layout{{}, {Shape: []int{rows, width}, Strides: []int{0, 1}}},
			In:      []kernel.Buffer{matrix(), row()}, Out: []kernel.Buffer{matrix()},
		}
		for _, call := range []kernel.Call{
			norm,
			kernel.NormGrad{Norm: norm, DY: matrix(), DX: matrix(), DGain: row(), DBias: row(), Residual: matrix(), DXSum: row()},
			kernel.MapAndSum{Map: biased, Sums: []kernel.Buffer{row()}},
		} {
			task, err := Backend{}.Prepare("", call)
			require.NoError(t, err)
			allocations := testing.AllocsPerRun(5, func() { err = task() })
			require.NoError(t, err)
			require.Zero(t, allocations, "%T in %v", call, stored)
		}
	}
}
