package nn

import (
	"runtime"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// storage is a solver's own memory. On a device, it is freed once nothing refers to it.
type storage struct {
	kernel.Buffer
	device  kernel.Device // nil for the host
	cleanup runtime.Cleanup
}

// newStorage leaves a device's memory as it finds it.
func newStorage(d kernel.Device, t kernel.Type, n int) (s *storage, err error) {
	s = &storage{device: d}
	if d == nil {
		s.Buffer, err = kernel.AllocHost(t, n)
	} else {
		err = d.Use(func() (err error) { s.Buffer, err = d.Alloc(t, n); return err })
	}
	if err != nil {
		return nil, err
	}
	if d != nil {
		s.cleanup = runtime.AddCleanup(s, func(b kernel.Buffer) { free(d, b) }, s.Buffer)
	}
	return s, nil
}

func free(d kernel.Device, b kernel.Buffer) {
	_ = d.Use(func() error { return d.Free(b) }) // if the device is closed, that has freed it
}

// release frees any device memory now, and not when the collector gets to it.
func (s *storage) release() {
	if s != nil && s.device != nil {
		s.cleanup.Stop()
		free(s.device, s.Buffer)
	}
}

// fetch returns the contents in host memory.
func (s *storage) fetch() (kernel.Buffer, error) {
	if s.device == nil {
		return s.Buffer, nil
	}
	host, err := kernel.AllocHost(s.Type, s.Len)
	if err != nil {
		return host, err
	}
	return host, s.device.Use(func() error { return s.device.Download(host, s.Buffer) })
}
