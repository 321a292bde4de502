package nn

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Embedding maps ids of shape [...] (int, int32 or int64) to rows of Weight,
// giving shape [..., width]. An id outside the table is an error when the graph runs.
type Embedding struct {
	Weight *Param // [count, width]
}

// NewEmbedding adds the parameter name.weight, drawn from the standard normal as in PyTorch.
func NewEmbedding(params *Params, name string, count, width int) (*Embedding, error) {
	weight, err := params.add(name+".weight", (*rand.Rand).NormFloat64, count, width)
	if err != nil {
		return nil, fmt.Errorf("nn.NewEmbedding: %w", err)
	}
	return &Embedding{weight}, nil
}

// Tied returns an output layer, without a bias, whose weights are the embedding's own.
func (l *Embedding) Tied() *Linear {
	if l == nil {
		return nil // whose Forward gives an error
	}
	return &Linear{Weight: l.Weight}
}

const embeddingName = "nn.Embedding"

// Forward implements [Layer].
func (l *Embedding) Forward(ids *Node) (*Node, error) {
	table, err := l.table(ids)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", embeddingName, err)
	}
	return adapter.ApplyAs(embeddingName, op.Embedding{}, table, ids)
}

func (l *Embedding) table(ids *Node) (*Node, error) {
	if l == nil || !l.Weight.hasRank(2) {
		return nil, errors.New("its Weight is not a matrix; make the layer with NewEmbedding")
	}
	in, err := adapter.Describe("ids", ids)
	if err != nil {
		return nil, err
	}
	if !in.IsIndex() {
		return nil, fmt.Errorf("ids has type %v; want int, int32 or int64", in.Dtype)
	}
	return l.Weight.Node(ids.Graph())
}
