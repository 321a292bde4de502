package cuda

import "gorgonia.org/gorgonia"

// Compile is [Device.NewMachine] in a form that names no type of this package, for code that takes a device
// as a value and so links no GPU kernels itself. The weights are kept on the device. A memoryLimit of 0 is none.
func (d *Device) Compile(g *gorgonia.ExprGraph, weights gorgonia.Nodes, memoryLimit int) (gorgonia.VM, error) {
	opts := []Option{KeepOnDevice(weights...)}
	if memoryLimit != 0 {
		opts = append(opts, WithMemoryLimit(memoryLimit))
	}
	m, err := d.NewMachine(g, opts...)
	if err != nil {
		return nil, err
	}
	return m, nil
}
