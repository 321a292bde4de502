package fuse

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/ops"
)

// The rules for native ops that are silently wrong.

func reshape(r *rewriter, n *node) (*node, error) {
	if !isAlias(n) {
		return nil, nil
	}
	return ops.Reshape(r.get(operand(n, 0)), n.Shape())
}

func inverseSqrt(r *rewriter, n *node) (*node, error) {
	if !isUnary(n, "invSqrt") {
		return nil, nil
	}
	root, err := gorgonia.Sqrt(r.get(operand(n, 0)))
	if err != nil {
		return nil, err
	}
	return gorgonia.Inverse(root)
}

// dropout behaves as the native op is meant to: it draws anew on each run, and does nothing after gorgonia.EvalMode.
func dropout(r *rewriter, n *node) (*node, error) {
	if !is(n, "dropoutOp") {
		return nil, nil
	}
	rate := native.Float(n, "probability")
	if !(rate >= 0 && rate < 1) || !isFloat(n) {
		return nil, fmt.Errorf("it drops %v of a %v node; want less than 1 of a floating-point one", rate, n.Dtype())
	}
	var evaluating atomic.Bool
	var stream atomic.Uint64
	drop := func(x, y kernel.Buffer) kernel.Call {
		if evaluating.Load() {
			return kernel.Copy{Src: x, Dst: y}
		}
		return kernel.WithScratch(kernel.Int64.Size(), func(zero kernel.Buffer) kernel.Call {
			return kernel.Sequence{
				kernel.Fill{Dst: zero.As(kernel.Float64)},
				kernel.Dropout{Rate: rate, Stream: stream.Load(), Seed: zero.As(kernel.Int64), X: x, Y: y},
			}
		})
	}
	return adapter.Apply(adapter.Def{
		Name: "fuse.Dropout", Params: fmt.Sprint("rate ", rate, " for node ", n.ID()), Dtype: n.Dtype(), Shape: n.Shape(), InPlace: true,
		SetTraining: func(training bool) { evaluating.Store(!training) },
		Forward: func(a adapter.Args) kernel.Call {
			stream.Store(rand.Uint64())
			return drop(a.In[0], a.Out)
		},
		Grads: []adapter.Grad{{Over: adapter.OverUpstream, Kernel: func(a adapter.Args) kernel.Call { return drop(a.Upstream, a.Grad) }}},
	}, r.get(operand(n, 0)))
}
