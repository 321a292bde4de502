package dist

import (
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
)

// bucketBytes is the most that small gradients are packed into for one all-reduce.
const bucketBytes = 4 << 20

const solverName = "dist.DataParallel"

// DataParallel returns a solver that combines the gradients of the ranks along an axis, in
// buckets, and then lets solver step. The ranks must start from the same weights.
//
// If each rank has its own cost, the gradients are averaged. If the cost is one for them
// all, as [Partition.Mean] and the losses make it, each rank has a share of its gradient, and they are added.
func (m *Mesh) DataParallel(solver gorgonia.Solver, axis string) (_ gorgonia.Solver, err error) {
	defer named(solverName, &err)
	if solver == nil {
		return nil, errors.New("the solver is nil")
	}
	if err := m.check([]string{axis}); err != nil {
		return nil, err
	}
	if err := m.world.agree(fmt.Sprintf("%s along %q of %v", solverName, axis, m)); err != nil {
		return nil, err
	}
	g, err := m.along(axis)
	if err != nil {
		return nil, err
	}
	return &dataParallel{group: g, solver: solver, axes: m.axes([]string{axis})}, nil
}

type dataParallel struct {
	*group
	solver gorgonia.Solver
	axes   adapter.Axes // none for a group of one

	confirmed param.Table[bool]
	factor    float64
}

var _ param.Combiner = (*dataParallel)(nil)

func (d *dataParallel) Along() adapter.Axes    { return d.axes }
func (d *dataParallel) Inner() gorgonia.Solver { return d.solver }

func (d *dataParallel) Step(model []gorgonia.ValueGrad) error {
	params, err := d.combine(model)
	if err == nil {
		err = param.StepWith(d.solver, model, params)
	} else {
		err = fmt.Errorf("%s: %w", solverName, err)
		d.world.fail(err)
	}
	if err != nil {
		param.Discard(model...)
	}
	return err
}

// combine returns the parameters whose gradients it has changed.
func (d *dataParallel) combine(model []gorgonia.ValueGrad) ([]param.Param, error) {
	if d.silent() || len(model) == 0 {
		return nil, nil
	}
	params, err := param.List(model)
	if err != nil {
		return nil, err
	}
	if mean, ok := model[0].(*param.Mean); ok && len(d.axes.Without(mean.Weighed)) > 0 {
		return nil, errors.New("another solver hides it from nn.Accumulator, which must add up the ranks' weights; put that solver inside it")
	}
	joined, _ := param.CostAxes(params)
	d.factor = 1 / float64(d.axes.Without(joined).Size())
	if slices.ContainsFunc(params, func(p param.Param) bool { return !*d.confirmed.At(p) }) {
		if err := d.confirmModel(params); err != nil {
			return nil, err
		}
	}
	param.NoteCombined(params, d.axes)
	return params, param.Change(params, func(all []param.Gradients) (err error) {
		for _, g := range all {
			err = errors.Join(err, param.Run(g.Device, solverName, d.sumInBuckets(g.Buffers)))
		}
		return err
	})
}

// confirmModel compares the parameters one by one, so that a message can name the one that differs.
func (d *dataParallel) confirmModel(params []param.Param) error {
	if err := d.world.agree(fmt.Sprint("the first step of ", len(params), " parameters, with gradients times ", d.factor)); err != nil {
		return err
	}
	for i, p := range params {
		weights, err := p.Spec.Fetch(p.Weights)
		if err != nil {
			return err
		}
		what := fmt.Sprintf("parameter %d (%s), %v %v with checksum %08x", i, p.Name, p.Spec.Dtype, []int(p.Spec.Shape), crc32.ChecksumIEEE(kernel.Elements[byte](weights)))
		if err := d.confirm(what); err != nil {
			return err
		}
		*d.confirmed.At(p) = true
	}
	return nil
}

// sumInBuckets sends a large gradient as it lies, and packs the small ones.
func (d *dataParallel) sumInBuckets(gradients []kernel.Buffer) kernel.Call {
	return kernel.WithScratch(bucketBytes, func(scratch kernel.Buffer) kernel.Call {
		var calls, unpack kernel.Sequence
		bucket, filled := scratch.As(gradients[0].Type), 0
		flush := func() {
			if filled > 0 {
				calls = append(append(calls, d.Sum(bucket.Slice(0, filled))), unpack...)
			}
			unpack, filled = nil, 0
		}
		for _, g := range gradients {
			if g.Len > bucket.Len/2 {
				calls = append(calls, d.Sum(g), kernel.Axpby{A: d.factor, X: g, Out: g})
				continue
			}
			if filled+g.Len > bucket.Len {
				flush()
			}
			place := bucket.Slice(filled, g.Len)
			calls, unpack = append(calls, kernel.Copy{Src: g, Dst: place}), append(unpack, kernel.Axpby{A: d.factor, X: place, Out: g})
			filled += g.Len
		}
		flush()
		return calls
	})
}
