package nn

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// Reshape is [ops.Reshape] as a layer. A size of −1 lets it serve any batch size.
type Reshape struct{ To tensor.Shape }

// Forward implements [Layer].
func (l Reshape) Forward(x *Node) (*Node, error) { return ops.Reshape(x, l.To) }
