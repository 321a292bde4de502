package ops

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// SplitHeads turns x of shape [batch, seq, heads·dim] into [batch, heads, seq, dim].
func SplitHeads(x *Node, heads int) (*Node, error) {
	const name = "ops.SplitHeads"
	in, err := adapter.DescribeFloat("x", x)
	if err == nil && (len(in.Shape) != 3 || heads < 1 || in.Shape[2]%heads != 0) {
		err = fmt.Errorf("x has shape %v; for %d heads, want [batch seq heads·dim]", []int(in.Shape), heads)
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	batch, seq, dim := in.Shape[0], in.Shape[1], in.Shape[2]/heads
	return swapMiddle(name, x, [4]int{batch, seq, heads, dim}, batch, heads, seq, dim)
}

// MergeHeads undoes [SplitHeads].
func MergeHeads(x *Node) (*Node, error) {
	const name = "ops.MergeHeads"
	in, err := adapter.DescribeFloat("x", x)
	if err == nil && len(in.Shape) != 4 {
		err = fmt.Errorf("x has shape %v; want [batch heads seq dim]", []int(in.Shape))
	}
	if err != nil {
		return nil, invalid(name, err)
	}
	return swapMiddle(name, x, [4]int(in.Shape), in.Shape[0], in.Shape[2], in.Shape[1]*in.Shape[3])
}

// swapMiddle views x in a shape of four axes, and exchanges the middle two.
func swapMiddle(name string, x *Node, view [4]int, result ...int) (*Node, error) {
	swap := func(from [4]int, src, dst kernel.Buffer) kernel.Call {
		to, s := []int{from[0], from[2], from[1], from[3]}, kernel.PackedStrides(from[:])
		return kernel.StridedCopy{Shape: to, SrcStrides: []int{s[0], s[2], s[1], s[3]}, DstStrides: kernel.PackedStrides(to), Src: src, Dst: dst}
	}
	return adapter.Apply(adapter.Def{
		Name: name, Params: fmt.Sprint(view), Dtype: x.Dtype(), Shape: result,
		Forward: func(a adapter.Args) kernel.Call { return swap(view, a.In[0], a.Out) },
		Grads: []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call {
			return swap([4]int{view[0], view[2], view[1], view[3]}, a.Upstream, a.Grad)
		}}},
	}, x)
}
