package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) cachedAttention(_ string, c kernel.CachedAttention) error {
	return kernel.Unsupported(c)
}
