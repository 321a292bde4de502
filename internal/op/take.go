package op

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Take selects elements of x by their row-major positions, and has the shape of those.
type Take struct{}

func (Take) Name() string { return "op.Take" }

func (Take) Define(in adapter.Operands) (adapter.Def, error) {
	x, xErr := in.Float(0, "x")
	positions, positionsErr := indices(in, 1, "positions")
	if err := cmp.Or(xErr, positionsErr); err != nil {
		return adapter.Def{}, err
	}
	return gathering(x, kernel.Lines{Outer: 1, Length: kernel.Product(x.Shape), Inner: 1}, positions.Shape), nil
}
