package cpu

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// onEachCall runs a test on each of calls: tiny, and large enough for several workers.
func onEachCall(t *testing.T, test func(t *testing.T, build func(seed uint64) (kernel.Call, []kernel.Buffer))) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for name, call := range calls {
		for _, c := range []operands{
			{Type: kernel.Float64, rows: 3, width: 6},
			{Type: kernel.Float32, rows: 270, width: 520},
			{Type: kernel.BFloat16, rows: 270, width: 520},
		} {
			t.Run(fmt.Sprint(name, "/", c.Type), func(t *testing.T) {
				test(t, func(seed uint64) (kernel.Call, []kernel.Buffer) {
					o := c
					o.random = rand.New(rand.NewPCG(seed, 0))
					made := call(&o)
					return made, o.buffers
				})
			})
		}
	}
}

// steadyAllocs is the fewest allocations in one of many runs. Unlike testing.AllocsPerRun
// it leaves GOMAXPROCS alone, so any run may be the first in which some worker takes part.
// A goroutine is also allocated anew until each of the other threads has its fill of 64 spare ones.
func steadyAllocs(t *testing.T, run func() error) uint64 {
	fewest := uint64(math.MaxUint64)
	var before, after runtime.MemStats
	for tries := 0; tries < 400 && fewest > 0; tries++ {
		runtime.ReadMemStats(&before)
		err := run()
		runtime.ReadMemStats(&after)
		require.NoError(t, err)
		fewest = min(fewest, after.Mallocs-before.Mallocs)
	}
	return fewest
}

func TestWarmCallsAllocateNothing(t *testing.T) {
	onEachCall(t, func(t *testing.T, build func(uint64) (kernel.Call, []kernel.Buffer)) {
		call, _ := build(1)
		task, err := Backend{}.Prepare("", call)
		require.NoError(t, err)
		for _, workers := range []int{1, 2, 5} {
			runtime.GOMAXPROCS(workers)
			require.Zero(t, steadyAllocs(t, task), "the task, on %d workers", workers)
			require.Zero(t, steadyAllocs(t, func() error { return Backend{}.Run("", call) }), "Run, on %d workers", workers)
		}
	})
}

func TestATaskFollowsItsBuffersTheWorkersAndTheInstructionSet(t *testing.T) {
	available := simd.Available()
	onEachCall(t, func(t *testing.T, build func(uint64) (kernel.Call, []kernel.Buffer)) {
		runtime.GOMAXPROCS(1)
		call, got := build(1)
		task, err := Backend{}.Prepare("", call)
		require.NoError(t, err)
		require.NoError(t, task())

		defer Force(available[max(len(available)-2, 0)])()
		other, want := build(2)
		for i, b := range want {
			copy(kernel.Elements[byte](got[i]), kernel.Elements[byte](b))
		}
		require.NoError(t, Backend{}.Run("", other))
		runtime.GOMAXPROCS(3)
		require.NoError(t, task())
		for i, b := range want {
			require.True(t, bytes.Equal(kernel.Elements[byte](b), kernel.Elements[byte](got[i])), "buffer %d differs", i)
		}
	})
}
