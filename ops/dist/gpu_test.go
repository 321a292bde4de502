package dist

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
)

// fakeGPU has memory that the host cannot address. Like NCCL, its one link pairs up whatever comes next.
type fakeGPU struct {
	cpu.Backend
	rank    int
	memory  kernel.Buffer
	wire    mpi.Comm
	joins   int
	cutOff  bool // its collectives fail in the background, and never end
	hasDied atomic.Bool
}

func (g *fakeGPU) view(b kernel.Buffer) kernel.Buffer {
	return g.memory.Slice(int(b.Device), b.Bytes()).As(b.Type)
}

func (g *fakeGPU) Upload(dst, host kernel.Buffer) error { return g.Backend.Upload(g.view(dst), host) }
func (g *fakeGPU) Download(host, src kernel.Buffer) error {
	return g.Backend.Download(host, g.view(src))
}
func (g *fakeGPU) Identity() [16]byte                   { return [16]byte{byte(g.rank + 1)} }
func (*fakeGPU) CanLink() error                         { return nil }
func (*fakeGPU) NewLinkID() (id kernel.LinkID, _ error) { return id, nil }

func (g *fakeGPU) Join(kernel.LinkID, int, int) (kernel.Link, error) {
	g.joins++
	return fakeLink{staged{g, g.wire}, g}, nil
}

func (g *fakeGPU) LinkErr() error {
	if g.hasDied.Load() {
		return errors.New("the peer is gone")
	}
	return nil
}

type fakeLink struct {
	staged
	gpu *fakeGPU
}

func (l fakeLink) AllReduce(b kernel.Buffer, takeMax bool) error {
	if l.gpu.cutOff {
		l.gpu.hasDied.Store(true)
		select {}
	}
	return l.staged.AllReduce(b, takeMax)
}

// testRank is one of two, with two ops of one group.
type testRank struct {
	*World
	gpu *fakeGPU
	ops [2]*group
}

// sum adds up n copies of rank + 1 through one of the ops, and returns the last.
func (r testRank) sum(op int, executor kernel.Executor, n int) (float64, error) {
	b := kernel.Buffer{Type: kernel.Float32, Len: n, Device: 64}
	host := kernel.NewHost(b.Type, n)
	if gpu, ok := executor.(*fakeGPU); ok {
		host = gpu.view(b)
	} else {
		b = host
	}
	for i := range n {
		host.SetFloat(i, float64(r.Rank()+1))
	}
	err := r.ops[op].Sum(b).(kernel.Procedure).Run(executor, fmt.Sprint("op", op))
	return host.Float(n - 1), err
}

func (r testRank) newGPU() *fakeGPU {
	return &fakeGPU{rank: r.Rank(), memory: kernel.NewHost(kernel.Uint8, 1<<16), wire: r.gpu.wire}
}

func runTestRank(t *testing.T, program func(testRank) error) {
	t.Helper()
	require.NoError(t, Run(func(w *World) error {
		m, err := w.Mesh(Axis{Name: "a", Size: 2})
		require.NoError(t, err)
		r := testRank{World: w, gpu: new(fakeGPU)}
		r.gpu.wire, err = w.comm.Split(0, w.Rank())
		require.NoError(t, err)
		r.gpu = r.newGPU()
		for i := range r.ops {
			require.NoError(t, w.agree("an op"))
			r.ops[i], err = m.along("a")
			require.NoError(t, err)
		}
		return program(r)
	}))
}

func TestRanksInStepAddUpOnEachDevice(t *testing.T) {
	if !mpi.Launched() {
		for _, link := range []string{viaNCCL, viaHost} {
			output, err := mpitest.Launch(t, 2, time.Minute, []string{gpuLinkVariable + "=" + link})
			require.NoError(t, err, output)
		}
		return
	}
	runTestRank(t, func(r testRank) error {
		second := r.newGPU()
		for i, executor := range []kernel.Executor{r.gpu, cpu.Backend{}, second, r.gpu, second, cpu.Backend{}} {
			for _, n := range []int{1, 5000} {
				sum, err := r.sum(i%2, executor, n)
				require.NoError(t, err)
				require.Equal(t, 3.0, sum)
			}
		}
		if r.gpuLink == viaNCCL {
			require.Equal(t, [2]int{1, 1}, [2]int{r.gpu.joins, second.joins})
		}
		return nil
	})
}

func TestGPURanksThatPartWaysEndTheJob(t *testing.T) {
	if testing.Short() {
		t.Skip("skipping a long test")
	}
	const scenarioVariable, returned = "FUSEGRAD_TEST_SCENARIO", "the collective returned"
	otherOp := func(r testRank) (float64, error) { return r.sum(r.Rank(), r.gpu, 2) }
	scenarios := []struct {
		name, link, message string
		program             func(r testRank) (float64, error)
	}{
		{"another op", viaNCCL, `rank 1 reached the all-reduce of op1 \(call 3\) on a GPU`, otherOp},
		{"another op, through the host", viaHost, `rank 1 reached the all-reduce of op1 \(call 3\) on a GPU`, otherOp},
		{"another size", viaNCCL, `rank 1 reached the all-reduce of op0 \(call 2\) on a GPU, of 3 float32`, func(r testRank) (float64, error) {
			return r.sum(0, r.gpu, 2+r.Rank())
		}},
		{"another device", viaNCCL, `rank 1 reached .* on a newly opened GPU`, func(r testRank) (float64, error) {
			return r.sum(0, []kernel.Executor{r.gpu, r.newGPU()}[r.Rank()], 2)
		}},
		{"the CPU", viaNCCL, `rank 1 reached the all-reduce of op0 \(call 2\) on the CPU`, func(r testRank) (float64, error) {
			return r.sum(0, []kernel.Executor{r.gpu, cpu.Backend{}}[r.Rank()], 2)
		}},
		{"a link that fails", viaNCCL, `dist: rank \d of 2: the peer is gone`, func(r testRank) (float64, error) {
			r.gpu.cutOff = true
			return r.sum(0, r.gpu, 2)
		}},
	}
	if mpi.Launched() {
		i, err := strconv.Atoi(os.Getenv(scenarioVariable))
		require.NoError(t, err)
		runTestRank(t, func(r testRank) error {
			_, err := r.sum(0, r.gpu, 2)
			require.NoError(t, err)
			_, err = scenarios[i].program(r)
			fmt.Println(returned)
			return err
		})
		return
	}
	for i, s := range scenarios {
		output, err := mpitest.Launch(t, 2, time.Minute, []string{fmt.Sprint(scenarioVariable, "=", i), gpuLinkVariable + "=" + s.link})
		require.Error(t, err, s.name)
		require.Regexp(t, s.message, output, s.name)
		require.NotContains(t, output, returned, s.name)
	}
}

func TestSrunWithoutPMIxIsAnError(t *testing.T) {
	t.Setenv("SLURM_STEP_NUM_TASKS", "4")
	err := Run(func(*World) error { return errors.New("the program ran") })
	require.ErrorContains(t, err, "dist.Run: srun started 4 tasks")
	require.ErrorContains(t, err, "--mpi=pmix")
}
