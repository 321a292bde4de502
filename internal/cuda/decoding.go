package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// runDecoding is the part of Run for the calls that generate text.
func (d *Device) runDecoding(op string, c kernel.Call) error {
	switch c := c.(type) {
	case kernel.CachedAttention:
		return d.cachedAttention(op, c)
	case kernel.Sample:
		return d.sample(op, c)
	case kernel.Project:
		return d.project(op, c)
	default:
		return kernel.Unsupported(c)
	}
}

func (d *Device) product(c kernel.MatMul) error { return d.matMul(c) }

// workspaceParts is workspace, cut into parts of some bytes. It gives their addresses.
func (d *Device) workspaceParts(sizes ...int) (parts [4]uint64, err error) {
	end := 0
	for i, bytes := range sizes {
		parts[i] = uint64(end)
		end += kernel.CeilDiv(bytes, kernel.Alignment) * kernel.Alignment
	}
	work, err := d.workspace(end)
	for i := range sizes {
		parts[i] += work.Device
	}
	return parts, err
}
