package op

import (
	"math/rand/v2"
	"sync/atomic"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
)

// NativeDropout does what one of Gorgonia's Dropout nodes is meant to: it draws anew on each run.
// That node keeps the mode, so that its SetTraining and gorgonia.EvalMode both work as before.
type NativeDropout struct{ Node *adapter.Node }

func (NativeDropout) Name() string { return "fuse.Dropout" }

func (o NativeDropout) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	rate, mode := native.Float(o.Node, "probability"), native.Op(o.Node).(gorgonia.TrainModeOp)
	var stream atomic.Uint64
	drop := func(src, dst kernel.Buffer) kernel.Call {
		if !native.Bool(o.Node, "isTraining") {
			return copying(src, dst)
		}
		return kernel.WithScratch(kernel.Int64.Size(), func(zero kernel.Buffer) kernel.Call {
			return kernel.Sequence{
				kernel.Fill{Dst: zero.As(kernel.Float64)},
				kernel.Dropout{Rate: rate, Stream: stream.Load(), Seed: zero.As(kernel.Int64), X: src, Y: dst},
			}
		})
	}
	drawAndDrop := func(src, dst kernel.Buffer) kernel.Call {
		stream.Store(rand.Uint64())
		return drop(src, dst)
	}
	def := inPlace(linearMap(x, x.Shape, drawAndDrop, drop))
	def.SetTraining = func(training bool) { _ = mode.SetTraining(training) }
	return def, nil
}
