package ops

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Reshape returns x in another shape, one size of which may be −1 to be worked
// out. It replaces gorgonia.Reshape, whose result shares its input's memory
// unknown to the machine, so that later ops overwrite values and gradients.
// This one copies, unless nothing else needs the input.
func Reshape(x *Node, to tensor.Shape) (*Node, error) {
	return adapter.ApplyOp(op.Reshape{To: to}, x)
}
