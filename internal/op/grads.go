package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// upTo lists the numbers from 0 to n − 1.
func upTo(n int) (list []int) {
	for i := range n {
		list = append(list, i)
	}
	return list
}

// gradsOfFirst is one joint gradient for each of the first n operands.
func gradsOfFirst(n int, g adapter.Grad) (grads []adapter.Grad) {
	for of := range n {
		g.Of = of
		grads = append(grads, g)
	}
	return grads
}

// optional is buffers[i], and absent if there are not so many.
func optional(buffers []kernel.Buffer, i int) kernel.Buffer {
	if i >= len(buffers) {
		return kernel.Buffer{}
	}
	return buffers[i]
}
