package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) rotaryAngles(_ string, c kernel.RotaryAngles) error { return kernel.Unsupported(c) }
