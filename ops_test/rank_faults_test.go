package ops_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/mpi"
	"github.com/fusegrad/fusegrad/internal/mpitest"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

const scenarioVariable = "FUSEGRAD_TEST_SCENARIO"

func zeros(shape ...int) *node {
	return leaf(gorgonia.NewGraph(), "x", tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(shape...)))
}

func runGraph(y *node) error { return gorgonia.NewTapeMachine(y.Graph()).RunAll() }

// In each, odd is 1 on rank 1 and 0 elsewhere.
var rankFaults = []struct {
	name, message string
	program       func(w *dist.World, m *dist.Mesh, odd int) error
}{
	{"a bad label whose error is dropped", `rank 1 of 3: dist.CrossEntropy: label 9 in row 0 is outside \[0, 6\)`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		x := zeros(1, 2)
		_ = runGraph(must(get(m.Partition(tensor.Shape{1, 6}, dist.Spec{"", "a"})).CrossEntropy(x, leaf(x.Graph(), "y", labelsOf([]int{9 * odd}, 1)))))
		select {}
	}},
	{"a bad label in an op of one rank", `rank 1 of 3: .*ops.CrossEntropy: label 9 in row 0`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		x := zeros(1, 2)
		return runGraph(must(m.AllReduce(must(ops.CrossEntropy(x, leaf(x.Graph(), "y", labelsOf([]int{9 * odd}, 1)))))))
	}},
	{"meshes", `rank 1 reached the mesh \[\{a 3\} \{b 1\}\]`, func(w *dist.World, _ *dist.Mesh, odd int) error {
		_, err := w.Mesh(dist.Axis{Name: "a", Size: 1 + 2*odd}, dist.Axis{Name: "b", Size: 3 - 2*odd})
		return err
	}},
	{"shapes", `rank 1 reached dist.AllReduce of shape \[3 2\]`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		return runGraph(must(m.AllReduce(zeros(2+odd, 3-odd))))
	}},
	{"options", `rank 1 reached dist.ScaledSoftMax .* scale 2`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		return runGraph(must(get(m.Partition(tensor.Shape{6}, dist.Spec{"a"})).ScaledSoftMax(zeros(2), float64(1+odd))))
	}},
	{"weights", `rank 1 reached parameter 0 \(x\), float32 \[2\] with checksum`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		x := zeros(2)
		x.Value().Data().([]float32)[0] = float32(odd)
		get(gorgonia.Grad(must(ops.LogSumExp(x, 0)), x))
		return errors.Join(runGraph(x), get(m.DataParallel(nn.NewAdamW(1), "a")).Step([]gorgonia.ValueGrad{x}))
	}},
	{"a rank that stops early", `rank 1 reached the end of the program`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		if y := must(m.AllReduce(zeros(2))); odd == 0 {
			return runGraph(y)
		}
		return nil
	}},
	{"another graph", `rank 1 reached the all-reduce of dist.AllReduce \(call 3\)`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		return runGraph([]*node{must(m.AllReduce(zeros(2))), must(m.AllReduce(zeros(1 << 20)))}[odd])
	}},
	{"a rank that is killed", `rank 1 .*\ssignal 9`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		y := must(m.AllReduce(zeros(2)))
		if odd == 1 {
			return get(os.FindProcess(os.Getpid())).Kill()
		}
		return runGraph(y)
	}},
	{"a panic", `rank 1 of 3: panic: .*nil pointer`, func(_ *dist.World, m *dist.Mesh, odd int) error {
		return runGraph(must(m.AllReduce(zeros(*[]*int{new(2), nil}[odd]))))
	}},
}

func TestAFaultOnOneRankEndsThemAll(t *testing.T) {
	heavy(t)
	if mpi.Launched() {
		require.NoError(t, dist.Run(func(w *dist.World) error {
			return rankFaults[get(strconv.Atoi(os.Getenv(scenarioVariable)))].program(w, get(w.Mesh(dist.Axis{Name: "a", Size: 3})), w.Rank()%2)
		}))
		return
	}
	for i, fault := range rankFaults {
		output, err := mpitest.Launch(t, 3, time.Minute, []string{fmt.Sprint(scenarioVariable, "=", i)})
		require.Error(t, err, fault.name)
		require.Regexp(t, fault.message, output, fault.name)
	}
}

func TestUnderMPIRunAMissingLibraryIsAnError(t *testing.T) {
	if mpi.Launched() {
		require.NoError(t, dist.Run(func(*dist.World) error { return nil }))
		return
	}
	output, err := mpitest.Launch(t, 2, time.Minute, []string{"FUSEGRAD_MPI=" + filepath.Join(t.TempDir(), "libmpi.so")})
	require.Error(t, err)
	require.Contains(t, output, "an MPI launcher started this program, but Open MPI 3 or later cannot be loaded")
}

func TestMPIsOwnMonitoringSeesOneAllReduceOfFourBytes(t *testing.T) {
	if mpi.Launched() {
		require.NoError(t, dist.Run(func(w *dist.World) error {
			p := get(meshes(w)[1].Partition(tensor.Shape{2, 2, 4, 4}, dist.Spec{"dp", "tp"}))
			x := zeros(p.Shape()...)
			get(gorgonia.Grad(must(p.Mean(must(p.ScaledSoftMax(x, 1, ops.WithCausal())))), x))
			for range get(strconv.Atoi(os.Getenv(scenarioVariable))) {
				require.NoError(t, runGraph(x))
			}
			return nil
		}))
		return
	}
	collectives := regexp.MustCompile(`(?m)^(?:O2A|A2O|A2A)\s+0\s+(\d+) bytes\s+(\d+) msgs`)
	monitored := func(steps int) (sum dist.Tally) {
		prefix := filepath.Join(t.TempDir(), "monitoring")
		output, err := mpitest.Launch(t, 2, time.Minute, []string{
			fmt.Sprint(scenarioVariable, "=", steps), "OMPI_MCA_pml=ob1,monitoring",
			"OMPI_MCA_pml_monitoring_enable=2", "OMPI_MCA_pml_monitoring_enable_output=3", "OMPI_MCA_pml_monitoring_filename=" + prefix,
		})
		require.NoError(t, err, output)
		for _, m := range collectives.FindAllStringSubmatch(string(get(os.ReadFile(prefix+".0.prof"))), -1) {
			sum = plus(sum, dist.Tally{Calls: get(strconv.Atoi(m[2])), Bytes: get(strconv.Atoi(m[1]))})
		}
		return sum
	}
	require.Equal(t, plus(monitored(0), dist.Tally{Calls: 10, Bytes: 40}), monitored(10))
}

func TestDistRefusesBadArguments(t *testing.T) {
	var mesh *dist.Mesh
	require.EqualError(t, dist.Run(nil), "dist.Run: the program is nil")
	require.NoError(t, dist.Run(func(w *dist.World) error {
		mesh = meshes(w)[0]
		p, x := get(mesh.Partition(tensor.Shape{2, 3}, dist.Spec{"dp"})), zeros(2, 3)
		for message, err := range map[string]error{
			"dist.Mesh: the axes [{a 2}] do not multiply to the number of ranks, 1": errorOf(w.Mesh(dist.Axis{Name: "a", Size: 2})),
			`dist.Mesh: axis 1 is named "a"`:                                        errorOf(w.Mesh(dist.Axis{Name: "a", Size: 1}, dist.Axis{Name: "a", Size: 1})),
			`dist.Partition: the mesh has no axis "pp"`:                             errorOf(mesh.Partition(tensor.Shape{2}, dist.Spec{"pp"})),
			`dist.Partition: the mesh axis "dp" is named twice`:                     errorOf(mesh.Partition(tensor.Shape{2, 2}, dist.Spec{"dp", "dp"})),
			"dist.Partition: the shape [2] has too few axes":                        errorOf(mesh.Partition(tensor.Shape{2}, dist.Spec{"dp", "tp"})),
			"dist.Partition: axis 0 of the shape [0] is too short":                  errorOf(mesh.Partition(tensor.Shape{0}, dist.Spec{"dp"})),
			"dist.Shard: the whole tensor is float32 [3 2]; want float32 [2 3]":     errorOf(p.Shard(zeros(3, 2).Value())),
			"dist.Gather: the shard is nil":                                         errorOf(p.Gather(nil)),
			"dist.Mean: got shape [3 2]":                                            errorOf(p.Mean(zeros(3, 2))),
			"dist.Mean: the partition does not come from":                           errorOf(dist.Partition{}.Mean(x)),
			"dist.ScaledSoftMax: the partition does not come from":                  errorOf(dist.Partition{}.ScaledSoftMax(x, 1)),
			"dist.ScaledSoftMax: scale is NaN":                                      errorOf(p.ScaledSoftMax(x, nan)),
			"dist.AllReduce: x is nil":                                              errorOf(mesh.AllReduce(nil)),
			"dist.Fork: the mesh does not come from":                                errorOf(new(dist.Mesh).Fork(x)),
			`dist.AllGather: the spec ["dp" ""] does not use the mesh axis "tp"`:    errorOf(p.AllGather(x, "tp")),
			"dist.CrossEntropy: labels is nil":                                      errorOf(p.CrossEntropy(x, nil)),
			"dist.CrossEntropy: label smoothing is 2":                               errorOf(p.CrossEntropy(x, x, ops.WithLabelSmoothing(2))),
			"dist.LinearCrossEntropy: weight has shape [2 3]":                       errorOf(p.LinearCrossEntropy(x, x, x)),
			"dist.DataParallel: the solver is nil":                                  errorOf(mesh.DataParallel(nil, "dp")),
		} {
			require.ErrorContains(t, err, message)
		}
		return nil
	}))
	require.ErrorContains(t, errorOf(mesh.AllReduce(zeros(2))), "the world has ended")
}
