package op

import (
	"fmt"
	"math"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// DocumentSpans gives, for ids of shape [batch, seq], where each position's document begins and
// ends, as int32 [batch, seq, 2]. It is an op of its own so that all layers share one.
type DocumentSpans struct{}

func (DocumentSpans) Name() string { return "ops.WithDocuments" }

func (DocumentSpans) Define(in adapter.Operands) (adapter.Def, error) {
	ids, err := indices(in, 0, "ids")
	if err != nil {
		return adapter.Def{}, err
	}
	shape := padded(ids.Shape, 2)
	if len(shape) != 2 || shape[1] > math.MaxInt32 {
		return adapter.Def{}, fmt.Errorf("%s; want [batch seq] or [seq], with seq below 2^31", describe(ids))
	}
	return adapter.Def{
		Dtype: tensor.Int32, Shape: append(shape, 2),
		Forward: func(a adapter.Args) kernel.Call {
			return kernel.DocumentSpans{Length: shape[1], IDs: a.In[0], Spans: a.Out}
		},
	}, nil
}
