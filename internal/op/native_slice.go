package op

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
)

// NativeSlice does the work of one of Gorgonia's Slice nodes. It reads that node's
// bounds on each run, since gorgonia.UnsafeLet can move them.
type NativeSlice struct{ Node *adapter.Node }

func (NativeSlice) Name() string { return "fuse.Slice" }

func (o NativeSlice) Define(in adapter.Operands) (adapter.Def, error) {
	x, axis, err := alongAxis(in, native.Int(o.Node, "along"))
	if err != nil {
		return adapter.Def{}, err
	}
	lines := kernel.Along(x.Shape, axis)
	count := kernel.Product(o.Node.Shape()) / lines.Count()
	selecting := func(use func(selected view) mapping) mapping {
		return func(src, dst kernel.Buffer) kernel.Call {
			return kernel.Procedure{Run: func(w kernel.Executor, name string) error {
				selected, err := o.selected(lines, count)
				if err != nil {
					return err
				}
				return w.Run(name, use(selected)(src, dst))
			}}
		}
	}
	return linearMap(x, o.Node.Shape(), selecting(view.read), selecting(view.writeAmongZeros)), nil
}

func (o NativeSlice) selected(lines kernel.Lines, count int) (view, error) {
	start, step := 0, 1
	if s := native.SliceOf(o.Node); s != nil {
		start, step = s.Start(), max(s.Step(), 1)
	}
	if start < 0 || start+(count-1)*step >= lines.Length {
		return view{}, fmt.Errorf("%d places from %d in steps of %d pass the end of an axis of %d", count, start, step, lines.Length)
	}
	return places(lines, start, step, count), nil
}
