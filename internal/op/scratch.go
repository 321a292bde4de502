package op

import "github.com/fusegrad/fusegrad/internal/kernel"

// withScratch lends a call some buffers of type t, whose contents are stale. The call must not borrow any more.
func withScratch(t kernel.Type, lengths []int, call func([]kernel.Buffer) kernel.Call) kernel.Call {
	layOut := func(s *kernel.Scratch) []kernel.Buffer {
		buffers := make([]kernel.Buffer, len(lengths))
		for i, n := range lengths {
			buffers[i] = s.Take(t, n)
		}
		return buffers
	}
	bytes := kernel.ScratchBytes(func(s *kernel.Scratch) { layOut(s) })
	return kernel.WithScratch(bytes, func(memory kernel.Buffer) kernel.Call { return call(layOut(&kernel.Scratch{Memory: memory})) })
}
