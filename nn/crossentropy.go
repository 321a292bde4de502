package nn

import "github.com/fusegrad/fusegrad/ops"

// CrossEntropyLoss is [ops.CrossEntropy] as a layer. Its Labels tie it to one graph.
type CrossEntropyLoss struct {
	Labels  *Node
	Options []ops.LossOption
}

// Forward implements [Layer].
func (l CrossEntropyLoss) Forward(logits *Node) (*Node, error) {
	return ops.CrossEntropy(logits, l.Labels, l.Options...)
}
