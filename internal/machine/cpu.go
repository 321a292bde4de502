package machine

import (
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// hostDevice is the CPU as a device. Machines on it read their inputs, and leave their results, where they lie.
type hostDevice struct{ cpu.Backend }

// NewHost returns a Device for one machine on the CPU.
func NewHost() *Device { return NewDevice(hostDevice{}) }

func (d *Device) isHost() bool { return d.Device == hostDevice{} }

func (hostDevice) Use(f func() error) error { return f() }

func (hostDevice) Alloc(t kernel.Type, n int) (kernel.Buffer, error) {
	return kernel.AllocHost(t, n)
}

func (hostDevice) Free(kernel.Buffer) error { return nil }

func (hostDevice) Sync() error { return nil }
