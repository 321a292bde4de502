package op

import (
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Cast is x in another floating-point type.
type Cast struct{ To tensor.Dtype }

func (Cast) Name() string { return "ops.Cast" }

func (o Cast) Define(in adapter.Operands) (adapter.Def, error) {
	x, err := in.Float(0, "x")
	if err != nil {
		return adapter.Def{}, err
	}
	if !value.TypeOf(o.To).IsFloat() {
		return adapter.Def{}, fmt.Errorf("to is %s; want %s", value.Name(o.To), value.FloatNames)
	}
	cast := func(src, dst kernel.Buffer) kernel.Call { return kernel.Cast{Src: src, Dst: dst} }
	def := linearMap(x, x.Shape, cast, cast)
	def.Dtype = o.To
	return def, nil
}
