package dist

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

const (
	gpuLinkVariable  = "FUSEGRAD_GPU_LINK"
	viaNCCL, viaHost = "nccl", "host"
)

// offer is what a rank tells the others of its GPU. It is sent as it lies in memory.
type offer struct {
	identity [16]byte
	id       kernel.LinkID
	canLink  bool
}

// connect links the ranks' GPUs through NCCL if every rank can.
func (g *group) connect(executor kernel.Executor) (_ kernel.Link, err error) {
	offers := make([]offer, g.comm.Size)
	mine, obstacle := &offers[g.comm.Rank], errors.New("another rank cannot use it")
	linker, ok := executor.(kernel.Linker)
	if ok && g.world.gpuLink != viaHost {
		mine.identity, err = linker.Identity(), linker.CanLink()
		if err == nil && g.comm.Rank == 0 {
			mine.id, err = linker.NewLinkID()
		}
		mine.canLink = err == nil
		if err != nil {
			obstacle = err
		}
	}
	size := int(unsafe.Sizeof(*mine))
	if len(offers) > 1 {
		all := kernel.Buffer{Type: kernel.Uint8, Len: size * len(offers), Host: unsafe.Pointer(&offers[0])}
		g.world.count(&g.world.traffic.Checks, size)
		if err := g.checks.AllGather(all, all.Slice(g.comm.Rank*size, size)); err != nil {
			return nil, err
		}
	}
	seen := map[[16]byte]bool{}
	for _, o := range offers {
		if seen[o.identity] {
			obstacle = errors.New("two ranks share a GPU")
		}
		if o.canLink {
			seen[o.identity] = true
		}
	}
	switch {
	case len(seen) == len(offers):
		g.world.watchLinks(linker)
		return linker.Join(offers[0].id, g.comm.Rank, g.comm.Size)
	case g.world.gpuLink == viaNCCL:
		return nil, fmt.Errorf("%s asks for NCCL: %w", gpuLinkVariable, obstacle)
	case g.world.gpuLink != viaHost:
		g.world.warnOnce("fusegrad: GPU collectives go through host memory, and not NCCL", slog.Any("reason", obstacle))
	}
	return staged{executor, g.checks.Blocking()}, nil
}

func (w *World) watchLinks(l kernel.Linker) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Contains(w.linkers, l) {
		w.linkers = append(w.linkers, l)
	}
}

// linkErr reports a link that has failed. The program may be in any call of the driver, waiting for it.
func (w *World) linkErr() (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, l := range w.linkers {
		err = errors.Join(err, l.LinkErr())
	}
	return err
}

// staged is a link for device buffers, by way of copies on the host.
type staged struct {
	executor kernel.Executor
	host     kernel.Link
}

// through copies in, a part of all, to the host, and after the exchange copies out back.
func (s staged) through(all, in, out kernel.Buffer, exchange func(onHost func(kernel.Buffer) kernel.Buffer) error) error {
	return cpu.Backend{}.WithScratch(all.Bytes(), func(scratch kernel.Buffer) error {
		onHost := func(b kernel.Buffer) kernel.Buffer {
			return scratch.Slice(int(b.Device-all.Device), b.Bytes()).As(b.Type)
		}
		if err := s.executor.Download(onHost(in), in); err != nil {
			return err
		}
		if err := exchange(onHost); err != nil {
			return err
		}
		return s.executor.Upload(out, onHost(out))
	})
}

func (s staged) AllReduce(b kernel.Buffer, takeMax bool) error {
	return s.through(b, b, b, func(onHost func(kernel.Buffer) kernel.Buffer) error { return s.host.AllReduce(onHost(b), takeMax) })
}

func (s staged) AllGather(all, mine kernel.Buffer) error {
	return s.through(all, mine, all, func(onHost func(kernel.Buffer) kernel.Buffer) error {
		return s.host.AllGather(onHost(all), onHost(mine))
	})
}

func (s staged) ReduceScatter(all, mine kernel.Buffer) error {
	return s.through(all, all, mine, func(onHost func(kernel.Buffer) kernel.Buffer) error {
		return s.host.ReduceScatter(onHost(all), onHost(mine))
	})
}
