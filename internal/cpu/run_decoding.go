package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runDecoding(call kernel.Call) error {
	switch c := call.(type) {
	case kernel.CachedAttention:
		return e.cachedAttention(c)
	case kernel.Sample:
		return e.sample(c)
	default:
		return kernel.Unsupported(call)
	}
}
