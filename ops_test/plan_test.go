package ops_test

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

// eachPlan gives an adjustment for each plan that can be forced on rows, with online on and off.
func eachPlan(t *testing.T, across bool, test func(adjust func(*trial))) {
	t.Helper()
	for plan := ops.PlanAuto; plan <= ops.PlanThreePass; plan++ {
		if plan == ops.PlanAcross && !across {
			continue
		}
		test(func(c *trial) { c.plan, c.once = plan, true })
		if plan == ops.PlanAuto || plan == ops.PlanSplit || plan == ops.PlanAcross {
			test(func(c *trial) { c.plan, c.once, c.offline = plan, true, true })
		}
	}
}

func TestEveryPlanMeetsTheReference(t *testing.T) {
	shapes := [][]int{{1, 1}, {70, 3}, {5, 131}, {3, 2049}, {2, 20011}}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for i, shape := range shapes {
			if isSlower(b) && i == len(shapes)-1 {
				continue
			}
			eachOpAndType(func(op axisOp, dt tensor.Dtype) {
				x := randomValue(seeded(i), dt, 2, shape...)
				eachPlan(t, true, func(adjust func(*trial)) { op.verify(t, b, x, -1, adjust) })
			})
			for seed := range 12 {
				loss, masked := randomLoss(seeded(seed+20*i), allTypes[seed%4], shape), randomMaskCase(seeded(seed+20*i), allTypes[seed%4], shape)
				eachPlan(t, false, func(adjust func(*trial)) {
					loss.verify(t, b, adjust)
					masked.verify(t, b, adjust)
				})
			}
		}
	})
}

// One block holds a row of whole vectors in its registers, and on some cards a cluster holds a longer one than a block can.
func TestRowsThatABlockOrAClusterHolds(t *testing.T) {
	for i, dt := range allTypes {
		t.Run(dt.Name(), func(t *testing.T) {
			b := onGPUUnpooled
			vector := 16 / int(dt.Size())
			lengths := []int{129 * vector, 1000 * vector}
			if isHopper(t) {
				lengths = append(lengths, 16400*vector, 25000*vector+1)
			}
			onePass := func(c *trial) { c.plan, c.once = ops.PlanOnePass, true }
			for _, length := range lengths {
				shape := []int{3, length}
				x := floats(randomValue(seeded(i), dt, 2, shape...))
				copy(x[length:], repeated(-inf, length*3/4)) // whole parts of the second row
				x[3*length-1] = 9
				for _, op := range []axisOp{softMaxOp, logSoftMaxOp} {
					op.verify(t, b, valueOf(dt, x, shape...), -1, onePass)
				}
				plain := lossCase{lossSpec: defaultLoss(length/2, length-1, -100), logits: valueOf(dt, x, shape...)}
				plain.verify(t, b, onePass)
				plain.upstream = []float64{2}
				plain.verify(t, b, onePass)
				randomLoss(seeded(length), dt, shape).verify(t, b, onePass)
				randomMaskCase(seeded(length), dt, shape).verify(t, b, onePass)
			}
		})
	}
}

// Whole blocks of these rows are −Inf, and their one NaN or maximum lies in the first block or the last.
func TestEveryPlanOnBlocksOfMinusInfinity(t *testing.T) {
	const n = 9001
	var values []float64
	for _, marks := range []map[int]float64{{n - 1: 3}, {0: 3, 5000: -1e7}, {}, {0: nan}, {1: 1, n - 1: nan}, {4500: inf, 0: 1}} {
		row := repeated(-inf, n)
		for at, v := range marks {
			row[at] = v
		}
		values = append(values, row...)
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		for _, dt := range []tensor.Dtype{tensor.Float32, half.BFloat16} {
			x := valueOf(dt, values, len(values)/n, n)
			for _, op := range family {
				eachPlan(t, true, func(adjust func(*trial)) { op.verify(t, b, x, -1, adjust) })
				if !testing.Short() && !isSlower(b) { // enough columns for a strip to go online
					op.verify(t, b, transposed(valueOf(dt, slices.Repeat(values, 20), 120, n)), 0, func(c *trial) { c.once = true })
				}
			}
			loss := lossCase{lossSpec: defaultLoss(n-1, 0, 7, 0, 1, 0), logits: x, upstream: repeated(1, 6)}
			loss.reduction = ops.ReduceNone
			eachPlan(t, false, func(adjust func(*trial)) {
				loss.verify(t, b, adjust)
				maskCase{x: x, scale: 1}.verify(t, b, adjust)
			})
		}
	})
}

func TestOnlineCanBeSwitchedOffOnLongLines(t *testing.T) {
	heavy(t)
	onEach(t, fastest(), func(t *testing.T, b backend) {
		for _, offline := range []bool{false, true} {
			adjust := func(c *trial) { c.once, c.offline = true, offline }
			for _, dt := range []tensor.Dtype{tensor.Float32, half.Float16} {
				softMaxOp.verify(t, b, randomValue(seeded(1), dt, 2, 1, 1<<20), 1, adjust)
				statsOp.verify(t, b, randomValue(seeded(1), dt, 2, 40000, 3), 0, adjust)
				logSoftMaxOp.verify(t, b, randomValue(seeded(1), dt, 2, 70, 70001), 1, adjust)
				randomLoss(seeded(2), dt, []int{3, 300001}).verify(t, b, adjust)
			}
		}
	})
}

func TestStatisticsAlongEachAxis(t *testing.T) {
	heavy(t)
	onEach(t, kernelBackends()[1:], func(t *testing.T, b backend) {
		for _, rows := range []int{2, 2048} {
			x := randomValue(seeded(rows), tensor.Float32, 2, rows, 2048)
			for _, axis := range []int{-1, 0, 1} {
				c, lines := statsOp.trial(x, axis)
				want, _ := statsOp.reference.along(lines, floats(x), c.upstream)
				requireSame(t, want[0], floats(statsOp.verify(t, b, x, axis, func(c *trial) { c.once = true }).outputs[0]))
			}
		}
	})
}

func TestNoPlanIsMuchLessAccurateThanThreePasses(t *testing.T) {
	heavy(t)
	x := randomValue(seeded(1), tensor.Float32, 2, 1024, 2048)
	for _, op := range []axisOp{statsOp, softMaxOp, logSoftMaxOp} {
		c, lines := op.trial(x, 1)
		outputs, _ := op.reference.along(lines, floats(x), c.upstream)
		last := len(outputs) - 1
		onEach(t, kernelBackends()[1:], func(t *testing.T, b backend) {
			rmse := func(plan ops.Plan) float64 {
				c.plan, c.once = plan, true
				got := floats(c.run(t, b).outputs[last])
				return math.Sqrt(total(mapped(got, func(i int, v float64) float64 { return (v - outputs[last][i]) * (v - outputs[last][i]) })) / float64(len(got)))
			}
			classic := rmse(ops.PlanThreePass)
			for plan := ops.PlanAuto; plan < ops.PlanThreePass; plan++ {
				require.LessOrEqual(t, rmse(plan)/classic, 1.25, "%s under plan %v", op.name, plan)
			}
		})
	}
}

func TestTheChoiceOfPlan(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	softMax := func(axis int) func(*node) *node { return func(x *node) *node { return must(ops.SoftMax(x, axis)) } }
	causal := func(x *node) *node { return must(ops.ScaledSoftMax(x, 1, ops.WithCausal())) }
	loss := func(x *node) *node {
		return must(ops.CrossEntropy(x, unbound(x.Graph(), "y", tensor.Int, x.Shape()[0])))
	}
	cases := []struct {
		build        func(*node) *node
		dt           tensor.Dtype
		rows, length int
		// The plans on the CPU, and on a GPU with an H100's limits.
		want string
	}{
		{softMax(1), tensor.Float32, 2, 8, "three-pass across"},
		{softMax(1), tensor.Float32, 4096, 8, "across across"},
		{softMax(0), tensor.Float32, 2048, 2048, "across across"},
		{softMax(1), tensor.Float32, 1024, 2048, "three-pass one-pass"},
		{softMax(1), half.BFloat16, 1024, 50304, "three-pass one-pass"},
		{softMax(1), tensor.Float32, 1024, 50304, "three-pass one-pass"},
		{softMax(1), tensor.Float32, 1024, 1 << 18, "online one-pass"},
		{func(x *node) *node { return must(ops.LogSumExp(x, 1)) }, tensor.Float32, 1024, 1 << 17, "three-pass online"},
		{softMax(1), half.Float16, 1, 1 << 20, "split split"},
		{causal, tensor.Float32, 1024, 1024, "one-pass one-pass"},
		{loss, tensor.Float32, 1024, 50257, "three-pass one-pass"},
	}
	onEach(t, kernelBackends(), func(t *testing.T, b backend) {
		planOf, column := ops.PlanOf, 0
		if b.isa == nil {
			planOf, column = openGPU(t).PlanOf, 1
			if !isHopper(t) {
				t.Skip("the thresholds follow the card's shared memory")
			}
		}
		for _, c := range cases {
			g := gorgonia.NewGraph()
			y, want := c.build(unbound(g, "x", c.dt, c.rows, c.length)), strings.Fields(c.want)[column]
			what := fmt.Sprint(y.Op(), c.dt, c.rows, c.length)
			require.Equal(t, want, get(planOf(y)).String(), what)
			require.NoError(t, ops.DisableOnline(g))
			require.Equal(t, strings.Replace(want, "online", "three-pass", 1), get(planOf(y)).String(), what)
			if want != "across" {
				require.NoError(t, ops.ForcePlan(y, ops.PlanOnline))
				require.Equal(t, ops.PlanOnline, get(planOf(y)), what)
			}
		}
	})
}

func TestOnePassOfARowThatDoesNotFitTheGPU(t *testing.T) {
	g := gorgonia.NewGraph()
	y := must(ops.SoftMax(leaf(g, "x", valueOf(tensor.Float32, nil, 1<<20))))
	require.NoError(t, ops.ForcePlan(y, ops.PlanOnePass))
	const message = "a row of 1048576 float32 does not fit on chip"
	require.ErrorContains(t, errorOf(openGPU(t).PlanOf(y)), message)
	vm := onGPU.start(t, g, nil)
	require.ErrorContains(t, vm.RunAll(), message)
	require.NoError(t, vm.Close())
}
