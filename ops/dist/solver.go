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
	return &dataParallel{group: g, solver: solver, axis: axis, confirmed: map[param.Key]bool{}}, nil
}

type dataParallel struct {
	*group
	solver gorgonia.Solver
	axis   string

	confirmed map[param.Key]bool
	first     gorgonia.ValueGrad // of the model that factor is for
	factor    float64
}

func (d *dataParallel) Step(model []gorgonia.ValueGrad) error {
	if err := d.combine(model); err != nil {
		err = fmt.Errorf("%s: %w", solverName, err)
		d.world.fail(err)
		return err
	}
	return d.solver.Step(model)
}

func (d *dataParallel) combine(model []gorgonia.ValueGrad) error {
	if d.silent() || len(model) == 0 {
		return nil
	}
	params, err := param.List(model)
	if err != nil {
		return err
	}
	if n, isNode := model[0].(*Node); !isNode || d.first != model[0] {
		if d.first, d.factor = model[0], 1/float64(d.comm.Size); isNode && adapter.CostIsJoined(n, d.axis) {
			d.factor = 1
		}
	}
	if slices.ContainsFunc(params, func(p param.Param) bool { return !d.confirmed[p.Key] }) {
		if err := d.confirmModel(params); err != nil {
			return err
		}
	}
	return param.Change(params, func(all []param.Gradients) (err error) {
		for _, g := range all {
			err = errors.Join(err, g.Run(solverName, d.sumInBuckets(g.Buffers)))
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
		d.confirmed[p.Key] = true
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
				calls = append(calls, d.Sum(g), kernel.Blend{A: d.factor, X: g, Out: g})
				continue
			}
			if filled+g.Len > bucket.Len {
				flush()
			}
			place := bucket.Slice(filled, g.Len)
			calls, unpack = append(calls, kernel.Copy{Src: g, Dst: place}), append(unpack, kernel.Blend{A: d.factor, X: place, Out: g})
			filled += g.Len
		}
		flush()
		return calls
	})
}
