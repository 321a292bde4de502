package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Log is the natural logarithm.
type Log struct{}

func (Log) Name() string { return "ops.Log" }

func (Log) Define(in adapter.Operands) (adapter.Def, error) {
	return unary{
		value:    func(x expr) expr { return apply(kernel.Log, x) },
		gradient: func(x, _, dy expr) expr { return div(dy, x) },
	}.define(in)
}
