package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) documentSpans(_ string, c kernel.DocumentSpans) error { return kernel.Unsupported(c) }

func (d *Device) documentPositions(c kernel.DocumentPositions) error { return kernel.Unsupported(c) }
