package op

import (
	"cmp"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
)

// Embedding selects rows of a matrix. It resolves to a [Gather].
type Embedding struct{}

func (Embedding) Name() string { return "ops.Embedding" }

func (Embedding) Define(in adapter.Operands) (adapter.Def, error) {
	table, tableErr := in.Float(0, "table")
	_, idsErr := indices(in, 1, "ids")
	if err := cmp.Or(tableErr, idsErr); err != nil {
		return adapter.Def{}, err
	}
	if len(table.Shape) != 2 {
		return adapter.Def{}, fmt.Errorf("table has shape %v; want [count width]", []int(table.Shape))
	}
	return Gather{}.Define(in)
}
