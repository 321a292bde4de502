package op

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// mapping is a call that sets dst from src.
type mapping func(src, dst kernel.Buffer) kernel.Call

func copying(src, dst kernel.Buffer) kernel.Call { return kernel.Copy{Src: src, Dst: dst} }

func copyUpstream(a adapter.Args) kernel.Call { return copying(a.Upstream, a.Grad) }

// linearMap defines an op that is linear in its one operand, x. The gradient of a linear map is its transpose.
func linearMap(x adapter.Operand, shape []int, forward, transpose mapping) adapter.Def {
	def := adapter.Def{
		Dtype: x.Dtype, Shape: shape,
		Forward: func(a adapter.Args) kernel.Call { return forward(a.In[0], a.Out) },
	}
	if x.IsFloat() {
		def.Grads = []adapter.Grad{{Kernel: func(a adapter.Args) kernel.Call { return transpose(a.Upstream, a.Grad) }}}
	}
	return def
}

// inPlace says of a linear map that both its mappings are right when dst is src.
func inPlace(def adapter.Def) adapter.Def {
	def.InPlace = true
	for i := range def.Grads {
		def.Grads[i].Over = adapter.OverUpstream
	}
	return def
}

// Selects reports whether each element of o's result is just one of its first operand, whatever their values.
// An elementwise function can then be taken before o as well as after it.
func Selects(o adapter.Op) bool {
	switch o.(type) {
	case Copy, Detach, Reshape, Transpose, Slice, Gather, Take:
		return true
	default:
		return false
	}
}
