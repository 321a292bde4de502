package nn

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// Cast is [ops.Cast] as a layer. A cast to a half type starts mixed precision:
// the layers after it compute on half values, while their weights stay float32.
type Cast struct{ To tensor.Dtype }

// Forward implements [Layer].
func (l Cast) Forward(x *Node) (*Node, error) { return ops.Cast(x, l.To) }
