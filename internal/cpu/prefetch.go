package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

// One core cannot keep memory busy unless it asks for lines early, and in every
// pass. So each pass names what to prefetch while it computes.

// prefetch is one or two runs of memory, of elements of the given size. The zero prefetch is none.
type prefetch struct {
	first, second uintptr
	size          int
}

// prefetchAt prefetches so many elements after those that a pass is at.
func (g *group[T]) prefetchAt(ahead int, tensors []kernel.Buffer) prefetch {
	if g.packs { // the conversions prefetch for themselves
		return prefetch{}
	}
	size := tensors[0].Type.Size()
	skip := uintptr((g.offset + ahead) * size)
	return prefetch{uintptr(tensors[0].Host) + skip, uintptr(tensors[len(tensors)-1].Host) + skip, size}
}

// prefetchNext prefetches the next group's part of one or two tensors, or failing that is prefetchAhead.
func (g *group[T]) prefetchNext(tensors ...kernel.Buffer) prefetch {
	if g.ahead == 0 {
		return g.prefetchAhead(tensors...)
	}
	return g.prefetchAt(g.ahead, tensors)
}

// prefetchAhead prefetches just ahead of the pass.
func (g *group[T]) prefetchAhead(tensors ...kernel.Buffer) prefetch {
	const bytes = 2048
	switch {
	case g.columns:
		return g.prefetchAt(kernel.CeilDiv(bytes, g.count*sizeOf[T]())*g.stride, tensors)
	case g.online: // the block in hand has been read already
		return g.prefetchAt(chunk, tensors)
	default:
		return g.prefetchAt(bytes/tensors[0].Type.Size(), tensors)
	}
}

// prefetchFirstRead is for the pass that is first to read x, which the last group may have fetched already.
func (g *group[T]) prefetchFirstRead(x kernel.Buffer) prefetch {
	if g.ahead != 0 || g.resident {
		return prefetch{}
	}
	return g.prefetchAhead(x)
}

// unlessStreaming gives p unless the output is streamed, and so not to be brought into the cache.
func (g *group[T]) unlessStreaming(p prefetch) prefetch {
	if g.canStream() {
		return prefetch{}
	}
	return p
}
