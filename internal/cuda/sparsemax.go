package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) sparseMax(c kernel.SparseMax) error { return kernel.Unsupported(c) }

func (d *Device) sparseMaxGrad(c kernel.SparseMaxGrad) error { return kernel.Unsupported(c) }
