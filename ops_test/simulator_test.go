package ops_test

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// simulator is a device in host memory, so that the device machine is tested
// where there is no GPU. New memory is NaN, which shows any read before a write.
type simulator struct {
	mu   sync.Mutex
	live map[unsafe.Pointer]bool
}

func newSimulator() *simulator { return &simulator{live: map[unsafe.Pointer]bool{}} }

func (s *simulator) Use(f func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return f()
}

func poison(b kernel.Buffer) {
	bytes := kernel.Elements[byte](b)
	for i := range bytes {
		bytes[i] = 0xff
	}
}

func (s *simulator) Alloc(t kernel.Type, n int) (kernel.Buffer, error) {
	b := kernel.NewHost(t, n)
	poison(b)
	s.live[b.Host] = true
	return b, nil
}

func (s *simulator) Free(b kernel.Buffer) error {
	if !s.live[b.Host] {
		return errors.New("freed twice, or never allocated")
	}
	delete(s.live, b.Host)
	poison(b)
	return nil
}

func (s *simulator) Upload(dst, host kernel.Buffer) error { return s.Download(dst, host) }

func (*simulator) Download(host, src kernel.Buffer) error {
	if host.Bytes() != src.Bytes() {
		return errors.New("a copy between buffers of two sizes")
	}
	copy(kernel.Elements[byte](host), kernel.Elements[byte](src))
	return nil
}

func (*simulator) WithScratch(bytes int, use func(kernel.Buffer) error) error {
	b := kernel.NewHost(kernel.Uint8, bytes)
	poison(b)
	return use(b)
}

func (*simulator) Sync() error { return nil }

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

func (s *simulator) Run(op string, call kernel.Call) error {
	switch c := call.(type) {
	case kernel.Sequence:
		return c.RunOn(s, op)
	case kernel.Procedure:
		return c.Run(s, op)
	default:
		return cpu.Backend{}.Run(op, call)
	}
}
