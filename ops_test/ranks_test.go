package ops_test

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// onRanks runs a test in a world of one, and then under mpirun in worlds of other sizes.
func onRanks(t *testing.T, sizes []int, test func(w *dist.World)) {
	t.Helper()
	require.NoError(t, dist.Run(func(w *dist.World) error {
		test(w)
		if t.Failed() {
			return errors.New("the test failed")
		}
		return nil
	}))
	if mpi.Launched() {
		return
	}
	for _, ranks := range sizes {
		// Verbose, so that a failure is printed before the job is ended.
		output, err := mpitest.Launch(t, ranks, map[bool]time.Duration{false: 9 * time.Minute, true: 3 * time.Hour}[*large], nil, "-test.v", fmt.Sprint("-large=", *large), "-test.skip", flag.Lookup("test.skip").Value.String())
		require.NoError(t, err, "on %d ranks:\n%s", ranks, output)
		require.Equal(t, ranks, strings.Count(output, "--- PASS: "+t.Name()+" "), output)
	}
}

// meshes are those of the world's size with the axes dp and tp.
func meshes(w *dist.World) (all []*dist.Mesh) {
	for dp := 1; dp <= w.Size(); dp++ {
		if w.Size()%dp == 0 {
			all = append(all, get(w.Mesh(dist.Axis{Name: "dp", Size: dp}, dist.Axis{Name: "tp", Size: -1})))
		}
	}
	return all
}

func cut(m *dist.Mesh, v gorgonia.Value, spec ...string) *tensor.Dense {
	return get(get(m.Partition(v.Shape(), spec)).Shard(v))
}

// forcesNCCL reports whether groups of one exchange too, which changes the counts and the warnings.
func forcesNCCL() bool { return os.Getenv("FUSEGRAD_GPU_LINK") == "nccl" }

// traffic is what run sends, apart from checks.
func traffic(w *dist.World, run func()) dist.Traffic {
	w.ResetTraffic()
	run()
	sent := w.Traffic()
	sent.Checks = dist.Tally{}
	return sent
}

// once is one collective of some bytes if several ranks take part.
func once(ranks, bytes int) dist.Tally {
	if ranks == 1 && !forcesNCCL() {
		return dist.Tally{}
	}
	return dist.Tally{Calls: 1, Bytes: bytes}
}

func plus(tallies ...dist.Tally) (sum dist.Tally) {
	for _, t := range tallies {
		sum.Calls, sum.Bytes = sum.Calls+t.Calls, sum.Bytes+t.Bytes
	}
	return sum
}

// rankBackends are the back ends on which forcesNCCL has an effect, or else these.
func rankBackends(these []backend) []backend {
	if forcesNCCL() {
		return []backend{onGPUUnpooled, onGPU}
	}
	return these
}
