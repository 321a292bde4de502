package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) sample(_ string, c kernel.Sample) error { return kernel.Unsupported(c) }
