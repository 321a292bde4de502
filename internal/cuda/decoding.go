package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// runDecoding is the part of Run for the calls that generate text.
func (d *Device) runDecoding(op string, c kernel.Call) error {
	switch c := c.(type) {
	case kernel.CachedAttention:
		return d.cachedAttention(op, c)
	case kernel.Sample:
		return d.sample(op, c)
	default:
		return kernel.Unsupported(c)
	}
}

func (d *Device) product(c kernel.MatMul) error { return d.matMul(c) }
