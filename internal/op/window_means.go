package op

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// WindowMeans averages Count windows along an axis, Stride apart. The first starts Pad places before x, and what lies outside x is 0.
type WindowMeans struct{ Axis, Window, Pad, Stride, Count int }

func (WindowMeans) Name() string { return "op.WindowMeans" }

func (o WindowMeans) Define(in adapter.Operands) (adapter.Def, error) {
	x, axis, err := alongAxis(in, o.Axis)
	if err != nil {
		return adapter.Def{}, err
	}
	if min(o.Window, o.Stride, o.Count) < 1 {
		return adapter.Def{}, fmt.Errorf("there are %d windows of %d, %d apart; want 1 or more of each", o.Count, o.Window, o.Stride)
	}
	shape := withAxis(x.Shape, axis, o.Count)
	src, dst := kernel.Along(x.Shape, axis), kernel.Along(shape, axis)
	var forward, transpose []mapping
	for offset := -o.Pad; offset < o.Window-o.Pad; offset++ {
		// These windows have a place of x at this offset.
		first := max(0, (o.Stride-1-offset)/o.Stride)
		end := min(o.Count, (src.Length-offset+o.Stride-1)/o.Stride)
		if first < end {
			from, to := places(src, first*o.Stride+offset, o.Stride, end-first), places(dst, first, 1, end-first)
			forward, transpose = append(forward, from.to(to)), append(transpose, to.to(from))
		}
	}
	factor := 1 / float64(o.Window)
	return linearMap(x, shape, scaledSum(factor, forward), scaledSum(factor, transpose)), nil
}

// scaledSum sets dst to factor times the sum of some copies, each of which leaves out some of dst.
func scaledSum(factor float64, copies []mapping) mapping {
	return func(src, dst kernel.Buffer) kernel.Call {
		return kernel.WithScratch(dst.Bytes(), func(scratch kernel.Buffer) kernel.Call {
			term := scratch.As(dst.Type).Slice(0, dst.Len)
			calls := kernel.Sequence{kernel.Fill{Dst: dst}}
			for _, move := range copies {
				calls = append(calls, kernel.Fill{Dst: term}, move(src, term), kernel.Axpby{A: 1, X: dst, B: factor, Y: term, Out: dst})
			}
			return calls
		})
	}
}
