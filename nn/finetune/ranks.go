package finetune

import (
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

const dataAxis = "data"

// ranks is the processes that share each step. If there is one, it has no mesh.
type ranks struct {
	rank, size int
	mesh       *dist.Mesh
	mine, sum  *gorgonia.Node // a loss, and a vote to stop
	vm         gorgonia.VM
}

func joinRanks(world *dist.World) (r *ranks, err error) {
	if world == nil || world.Size() == 1 {
		return &ranks{size: 1}, nil
	}
	r = &ranks{rank: world.Rank(), size: world.Size()}
	if r.mesh, err = world.Mesh(dist.Axis{Name: dataAxis, Size: -1}); err != nil {
		return nil, err
	}
	g := gorgonia.NewGraph()
	r.mine = gorgonia.NewVector(g, tensor.Float64, gorgonia.WithShape(2), gorgonia.WithName("mine"))
	if r.sum, err = r.mesh.AllReduce(r.mine); err != nil {
		return nil, err
	}
	r.vm, err = ops.NewMachine(g)
	return r, err
}

// share returns this rank's rows.
func (r *ranks) share(rows []row) (mine []row) {
	for i := r.rank; i < len(rows); i += r.size {
		mine = append(mine, rows[i])
	}
	return mine
}

// add returns the sum of the ranks' numbers, and whether any rank wants to stop.
// They get a signal at different moments, and must stop after the same step.
func (r *ranks) add(x float64, stop bool) (sum float64, anyStop bool, err error) {
	if r.mesh == nil {
		return x, stop, nil
	}
	mine := []float64{x, 0}
	if stop {
		mine[1] = 1
	}
	if err := gorgonia.Let(r.mine, tensor.New(tensor.WithBacking(mine))); err != nil {
		return 0, false, err
	}
	if err := r.vm.RunAll(); err != nil {
		return 0, false, err
	}
	sums := r.sum.Value().Data().([]float64)
	return sums[0], sums[1] > 0, nil
}
