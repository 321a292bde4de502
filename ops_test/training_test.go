package ops_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/bfloat"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// regression is a small model in training, whose batches depend only on the step.
type regression struct {
	*nn.Checkpoint
	t       *testing.T
	x       *node
	weights gorgonia.Nodes
	vm      gorgonia.VM
	solver  gorgonia.Solver
}

func newRegression(t *testing.T, b backend, seed uint64, rows int, solver *nn.AdamW, scaled bool) *regression {
	r := &regression{t: t, Checkpoint: &nn.Checkpoint{Params: nn.NewParams(tensor.Float32, seed), Solver: solver}, x: zeros(rows, 3), solver: solver}
	y := must(get(nn.NewLinear(r.Params, "line", 3, 2)).Forward(r.x))
	get(nn.NewRMSNorm(r.Params, "unused", 2))
	cost := must(gorgonia.Mean(must(gorgonia.Square(y))))
	if scaled {
		r.Scaler = nn.NewLossScaler(solver)
		r.Scaler.GrowthInterval, r.solver = 2, r.Scaler
		cost = must(r.Scaler.Scale(cost))
	}
	r.weights = r.Params.Nodes(r.x.Graph())
	get(gorgonia.Grad(cost, r.weights...))
	if b.accumulates {
		r.vm = b.start(t, r.x.Graph(), r.weights)
	} else {
		r.vm = b.startKeeping(t, r.x.Graph(), r.weights...)
	}
	t.Cleanup(func() { require.NoError(t, r.vm.Close()) })
	return r
}

func (r *regression) run() {
	rows := r.x.Shape()[0]
	require.NoError(r.t, gorgonia.Let(r.x, valueOf(tensor.Float32, normals(seeded(1), 600, 1)[r.Step*rows*3:][:rows*3], rows, 3)))
	r.vm.Reset()
	require.NoError(r.t, r.vm.RunAll())
}

func (r *regression) train(steps int) (weights []float64) {
	for range steps {
		r.run()
		require.NoError(r.t, r.solver.Step(gorgonia.NodesToValueGrads(r.weights)))
		r.Step++
	}
	return slices.Concat(floats(r.weights[0].Value()), floats(r.weights[1].Value()))
}

func trainingBackends() []backend { return []backend{plainTape, dualTape, planned, onGPUUnpooled} }

func TestClippingScheduleAndDecayGroups(t *testing.T) {
	onEach(t, trainingBackends(), func(t *testing.T, b backend) {
		for _, limit := range []float64{0.01, 100} {
			// With no betas, a step is rate·g/(|g| + epsilon).
			r := newRegression(t, b, 1, 4, &nn.AdamW{
				LearningRate: 0.4, Epsilon: 1, WeightDecay: 0.5, ClipNorm: limit, DecayGroups: nn.DecayMatrices, Schedule: nn.WarmupCosine(4, 10, 0),
			}, false)
			for _, rate := range []float64{0.1, 0.2} {
				want := r.train(0)
				r.run()
				g := slices.Concat(floats(get(r.weights[0].Grad())), floats(get(r.weights[1].Grad())))
				factor := min(limit/(math.Sqrt(dotOf(g, g))+1e-6), 1)
				for i := range want {
					want[i] = want[i]*(1-rate*0.5*truth(i < 6)) - rate*g[i]*factor/(math.Abs(g[i]*factor)+1)
				}
				require.NoError(t, r.solver.Step(gorgonia.NodesToValueGrads(r.weights)))
				require.InDeltaSlice(t, want, r.train(0), 1e-7)
			}
			before := r.train(0)
			require.NoError(t, gorgonia.Let(r.x, valueOf(tensor.Float32, repeated(nan, 12), 4, 3)))
			r.vm.Reset()
			require.NoError(t, r.vm.RunAll())
			require.EqualError(t, r.solver.Step(gorgonia.NodesToValueGrads(r.weights)), "nn.AdamW: the gradients have length NaN, which cannot be clipped")
			require.Equal(t, before, r.train(0))
		}
	})
	var factors []float64
	for _, step := range []int{0, 1, 2, 4, 6, 99} {
		factors = append(factors, nn.WarmupCosine(2, 6, 0.2)(step))
	}
	require.InDeltaSlice(t, []float64{0.5, 1, 1, 0.6, 0.2, 0.2}, factors, 1e-15)
}

func TestAccumulatingIsOneLargerBatch(t *testing.T) {
	onEach(t, trainingBackends(), func(t *testing.T, b backend) {
		solver := func() *nn.AdamW { return &nn.AdamW{LearningRate: 0.3, Beta1: 0.5, Epsilon: 1} }
		parts := newRegression(t, b, 1, 4, solver(), true)
		parts.solver = get(nn.Accumulate(parts.solver, 3))
		require.Equal(t, parts.train(0), parts.train(2), "no step before the third batch")
		require.InDeltaSlice(t, newRegression(t, b, 1, 12, solver(), false).train(4), parts.train(10), 1e-6)
	})
	require.EqualError(t, errorOf(nn.Accumulate(nn.NewAdamW(1), 0)), "nn.Accumulate: batches is 0; want 1 or more")
}

func scheduled() *nn.AdamW {
	solver := nn.NewAdamW(0.1)
	solver.ClipNorm, solver.Schedule = 0.5, nn.WarmupCosine(2, 8, 0.1)
	return solver
}

func TestAResumedRunGoesOnBitForBit(t *testing.T) {
	onEach(t, trainingBackends(), func(t *testing.T, b backend) {
		path := filepath.Join(t.TempDir(), "run.safetensors")
		first, second := newRegression(t, b, 1, 4, scheduled(), true), newRegression(t, b, 2, 4, scheduled(), true)
		first.train(3)
		second.train(1)
		first.Metadata = map[string]string{"note": "é\n"}
		require.NoError(t, first.Save(path))
		require.NoError(t, second.Load(path))
		require.Equal(t, first.train(4), second.train(4))
		require.Equal(t, first.Scaler.Factor(), second.Scaler.Factor())
		require.Equal(t, first.Metadata, second.Metadata)
		require.Equal(t, first.Metadata, get(nn.ReadMetadata(path)))
		require.Len(t, get(os.ReadDir(filepath.Dir(path))), 1)
	})
}

func TestFormatVersionOneOpens(t *testing.T) {
	r := newRegression(t, plainTape, 2, 4, scheduled(), true)
	require.NoError(t, r.Load("testdata/version1.safetensors"))
	require.Equal(t, 3, r.Step)
	require.InDeltaSlice(t, newRegression(t, plainTape, 1, 4, scheduled(), true).train(7), r.train(4), 1e-6)
}

func TestAFileFromPythonOpens(t *testing.T) {
	// It has the weights 0.5, 1, …, 3 as bfloat16 and the biases −1 and 0.25 as float16, among others.
	for _, dt := range allTypes {
		c := nn.Checkpoint{Params: nn.NewParams(dt, 1)}
		line := get(nn.NewLinear(c.Params, "line", 3, 2))
		require.NoError(t, c.Load("testdata/python.safetensors"))
		path := filepath.Join(t.TempDir(), "copy")
		require.NoError(t, c.Save(path))
		line.Weight.Value().Zero()
		require.NoError(t, c.Load(path))
		require.Equal(t, []float64{0.5, 1, 1.5, 2, 2.5, 3, -1, 0.25}, append(floats(line.Weight.Value()), floats(line.Bias.Value())...))
	}
}

func TestABadCheckpointChangesNothing(t *testing.T) {
	good, path := get(os.ReadFile("testdata/version1.safetensors")), filepath.Join(t.TempDir(), "bad")
	edited := func(from, to string) []byte {
		require.Contains(t, string(good), from)
		return bytes.Replace(good, []byte(from), []byte(to), 1)
	}
	header := func(text string) []byte {
		return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)
	}
	r, untouched := newRegression(t, plainTape, 2, 4, scheduled(), true), newRegression(t, plainTape, 2, 4, scheduled(), true)
	for message, data := range map[string][]byte{
		"it is cut short: it has 0 bytes":                 nil,
		"it is cut short, within its header":              good[:100],
		`it is cut short: tensor "unused.weight" ends at`: good[:len(good)-1],
		"it is damaged":                                    append(slices.Clone(good), 0),
		"it is not in the safetensors format":              bytes.Repeat([]byte{0xff}, 64),
		"multiplication overflow":                          header(`{"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`),
		`tensor "a" ends at byte 4000000000000`:            header(`{"a":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}`),
		`it has no tensor "unused.weight"`:                 edited(`"unused.weight"`, `"unused.wejght"`),
		`no tensor "fusegrad.adamw.line.bias.exp_avg_sq"`:  edited(`bias.exp_avg_sq`, `bias.exp_avg_sr`),
		`tensor "line.weight" has shape [3 2]; want [2 3]`: edited(`"line.weight":{"dtype":"F32","shape":[2,3]`, `"line.weight":{"dtype":"F32","shape":[3,2]`),
		`tensor "line.bias" has type I32`:                  edited(`"line.bias":{"dtype":"F32"`, `"line.bias":{"dtype":"I32"`),
		`it has format version "2"`:                        edited(`version":"1"`, `version":"2"`),
	} {
		require.NoError(t, os.WriteFile(path, data, 0o644))
		err := r.Load(path)
		require.ErrorContains(t, err, message)
		require.ErrorContains(t, err, path)
	}
	require.Equal(t, untouched.train(2), r.train(2))
	require.ErrorIs(t, r.Save(filepath.Join(path+"-missing", "file")), os.ErrNotExist)
	require.ErrorContains(t, r.Save(filepath.Dir(path)), "is not a plain file")
}

func TestASaveThatIsKilledLeavesAWholeFile(t *testing.T) {
	heavy(t)
	c := nn.Checkpoint{Params: nn.NewParams(half.BFloat16, 1)}
	table := get(nn.NewEmbedding(c.Params, "table", 512, 1024)).Weight.Value()
	for path := os.Getenv(scenarioVariable); path != ""; c.Step++ {
		copy(table.Data().([]bfloat.BFloat16), slices.Repeat([]bfloat.BFloat16{bfloat.BFloat16(c.Step)}, table.Size()))
		require.NoError(t, c.Save(path))
	}
	for i := range 6 {
		path := filepath.Join(t.TempDir(), "run")
		saver := exec.CommandContext(t.Context(), os.Args[0], "-test.run", t.Name())
		saver.Env = append(os.Environ(), scenarioVariable+"="+path)
		require.NoError(t, saver.Start())
		require.Eventually(t, func() bool { return errorOf(os.Stat(path)) == nil }, time.Minute, time.Millisecond)
		time.Sleep(time.Duration(i) * 1700 * time.Microsecond)
		require.NoError(t, saver.Process.Kill())
		require.Error(t, saver.Wait())
		require.NoError(t, c.Load(path))
		require.Equal(t, []bfloat.BFloat16{bfloat.BFloat16(c.Step)}, slices.Compact(table.Data().([]bfloat.BFloat16)))
	}
}

func TestThePlannedMachineSharesMemoryAndRunsAnyNativeOp(t *testing.T) {
	x := leaf(gorgonia.NewGraph(), "x", valueOf(tensor.Float64, repeated(0.5, 1000), 1000))
	y := x
	for range 50 {
		y = must(gorgonia.Cos(must(ops.GELU(y))))
	}
	vm := get(ops.NewMachine(x.Graph()))
	require.NoError(t, vm.RunAll())
	got := floats(y.Value())
	require.LessOrEqual(t, vm.(interface{ Bytes() int }).Bytes(), 2*8192)
	require.NoError(t, runGraph(y))
	require.Equal(t, floats(y.Value()), got)
}
