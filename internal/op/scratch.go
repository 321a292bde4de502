package op

import "github.com/fusegrad/fusegrad/internal/kernel"

// withScratch lends a call some buffers of type t, whose contents are stale. The call must not borrow any more.
func withScratch(t kernel.Type, lengths []int, call func([]kernel.Buffer) kernel.Call) kernel.Call {
	const alignment = 64
	starts, end := make([]int, len(lengths)), 0
	for i, n := range lengths {
		starts[i] = end
		end += kernel.CeilDiv(n, alignment) * alignment
	}
	return kernel.WithScratch(end*t.Size(), func(scratch kernel.Buffer) kernel.Call {
		buffers := make([]kernel.Buffer, len(lengths))
		for i, n := range lengths {
			buffers[i] = scratch.As(t).Slice(starts[i], n)
		}
		return call(buffers)
	})
}
