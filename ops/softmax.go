package ops

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SoftMax returns exp(x) / Σ exp(x) along one axis: the last by default, and
// counted from the end if negative. It replaces gorgonia.SoftMax.
//
// A row that holds NaN or +Inf, or only −Inf, becomes NaN and affects no other.
// For its logarithm use [LogSoftMax]: on Gorgonia's machines, gorgonia.Log of it can be −Inf.
func SoftMax(x *Node, axes ...int) (*Node, error) {
	return softMax("ops.SoftMax", x, axes, 1, false)
}

// LogSoftMax returns the logarithm of [SoftMax], which stays finite where the
// softmax itself underflows.
func LogSoftMax(x *Node, axes ...int) (*Node, error) {
	return softMax("ops.LogSoftMax", x, axes, 1, true)
}

// SoftMin returns the [SoftMax] of −x.
func SoftMin(x *Node, axes ...int) (*Node, error) {
	return softMax("ops.SoftMin", x, axes, -1, false)
}

func softMax(name string, x *Node, axes []int, scale float64, log bool) (*Node, error) {
	axis := -1
	if len(axes) > 1 {
		return nil, invalid(name, fmt.Errorf("got axes %v; want at most one", axes))
	} else if len(axes) == 1 {
		axis = axes[0]
	}
	in, axis, err := alongAxis(name, x, axis)
	if err != nil {
		return nil, err
	}
	sweep := in.Sweep(axis)
	sweep.Writes = true
	def := softMaxDef(name, in, axis, sweep, scale, log)
	if !log {
		logDef := softMaxDef(name, in, axis, sweep, scale, true)
		logDef.Params += " log"
		def.SoftMax = &adapter.SoftMax{Axis: axis, Plain: scale == 1, Log: &logDef}
	}
	return adapter.Apply(def, x)
}

func softMaxDef(name string, in adapter.Operand, axis int, sweep *kernel.Sweep, scale float64, log bool) adapter.Def {
	return adapter.Def{
		Name: name, Params: fmt.Sprint("axis ", axis), Dtype: in.Dtype, Shape: in.Shape, Sweep: sweep,
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.SoftMax{Lines: sweep.Lines, Scale: scale, Log: log, X: a.In[0], Y: a.Out}
		},
		Grads: []adapter.Grad{{
			Output: true, Over: adapter.OverUpstream,
			Kernel: func(a adapter.Args) kernel.Call {
				return kernel.SoftMaxGrad{Lines: sweep.Lines, Scale: scale, Log: log, Y: a.Out, DY: a.Upstream, DX: a.Grad}
			},
		}},
	}
}

// alongAxis checks the arguments of an op that works along one axis of x, and resolves the axis.
func alongAxis(name string, x *Node, axis int) (adapter.Operand, int, error) {
	in, err := adapter.DescribeFloat("x", x)
	if err == nil {
		axis, err = in.Axis(axis)
	}
	if err != nil {
		return in, 0, invalid(name, err)
	}
	return in, axis, nil
}
