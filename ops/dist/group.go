package dist

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/mpi"
)

// group is some ranks of a mesh, as one op uses them. It is a kernel.Group and an op.Group.
type group struct {
	*members
	site int64 // the event at which the op was made
	comm mpi.Comm
}

// lanes is how many communicators a group deals out to its ops. If ranks reach different
// ops, they then wait on different lanes and the watchdog names both. On one, MPI would mix their data.
const lanes = 32

type members struct {
	world  *World
	name   string
	lanes  []mpi.Comm
	dealt  int
	checks mpi.Comm                        // where the ranks meet before a collective
	links  map[kernel.Executor]kernel.Link // for the buffers of each device
}

func (g *group) String() string { return g.name }

// silent reports whether the group's collectives do nothing.
func (g *group) silent() bool { return g.comm.Size == 1 && g.world.gpuLink != viaNCCL }

// orNil is the group as package kernel wants it.
func (g *group) orNil() kernel.Group {
	if g.silent() {
		return nil
	}
	return g
}

// smallBytes is the size up to which a check would cost as much as the collective itself.
const smallBytes = 4 << 10

// enter records a collective on b, and returns the link to run it on. The ranks first make sure that they
// are in the same one, unless it is small and on the host. NCCL has no lanes: it pairs up whatever comes next.
func (g *group) enter(what string, executor kernel.Executor, b kernel.Buffer) (kernel.Link, error) {
	if b.Host != nil {
		g.world.record(what + " on the CPU")
		if b.Bytes() <= smallBytes {
			return g.comm, nil
		}
		return g.comm.Blocking(), g.meet(fmt.Sprintf("%s on the CPU, of %d %v", what, b.Len, b.Type))
	}
	g.world.record(what + " on a GPU")
	link, place := g.links[executor], "a GPU"
	if link == nil {
		place = "a newly opened GPU"
	}
	err := g.meet(fmt.Sprintf("%s on %s, of %d %v", what, place, b.Len, b.Type))
	if err == nil && link == nil {
		link, err = g.connect(executor)
		g.links[executor] = link
	}
	return link, err
}

// exchange is one collective on b. sent is how many bytes of it are this rank's to give.
func (g *group) exchange(kind string, tally *Tally, b kernel.Buffer, sent int, run func(kernel.Link) error) kernel.Call {
	return kernel.Procedure{Run: func(executor kernel.Executor, op string) error {
		w := g.world
		if err := w.usable(); err != nil || g.comm.Size == 1 && (b.Host != nil || g.silent()) {
			return err
		}
		link, err := g.enter(fmt.Sprintf("the %s of %s (call %d)", kind, op, g.site), executor, b)
		if err == nil {
			w.count(tally, sent)
			err = run(link)
		}
		if err != nil {
			w.fail(fmt.Errorf("%s: the %s of %d bytes failed: %w", op, kind, b.Bytes(), err))
		}
		return err
	}}
}

// Sum implements kernel.Group. b is not of a half type.
func (g *group) Sum(b kernel.Buffer) kernel.Call { return g.reduce(b, false) }

// Max implements kernel.Group.
func (g *group) Max(b kernel.Buffer) kernel.Call { return g.reduce(b, true) }

func (g *group) reduce(b kernel.Buffer, takeMax bool) kernel.Call {
	return g.exchange("all-reduce", &g.world.traffic.AllReduce, b, b.Bytes(), func(l kernel.Link) error { return l.AllReduce(b, takeMax) })
}

// SumInto implements op.Group. It adds half values in float32, so that the sum is rounded once.
func (g *group) SumInto(dst, src kernel.Buffer) kernel.Call {
	if !src.Type.IsHalf() || g.silent() {
		return kernel.Sequence{kernel.Copy{Src: src, Dst: dst}, g.Sum(dst)}
	}
	return kernel.WithScratch(2*src.Bytes(), func(scratch kernel.Buffer) kernel.Call {
		wide := scratch.As(kernel.Float32)
		return kernel.Sequence{kernel.Cast{Src: src, Dst: wide}, g.Sum(wide), kernel.Cast{Src: wide, Dst: dst}}
	})
}

// AllGather implements op.Group.
func (g *group) AllGather(lines kernel.Lines, whole, part kernel.Buffer) kernel.Call {
	return split{g, lines}.gather(whole, part)
}

// ReduceScatter implements op.Group.
func (g *group) ReduceScatter(lines kernel.Lines, part, whole kernel.Buffer) kernel.Call {
	return split{g, lines}.reduceScatter(part, whole)
}

// Own implements op.Group.
func (g *group) Own(lines kernel.Lines, part, whole kernel.Buffer) kernel.Call {
	return split{g, lines}.cut(whole, part, g.comm.Rank)
}

// split is a tensor, cut along its lines among a group. For a collective the parts lie one after another, padded to one size.
type split struct {
	*group
	kernel.Lines
}

// share is where the i-th of some nearly equal parts of n begins, and its size. The larger ones come first.
func share(n, parts, i int) (start, size int) {
	return i*(n/parts) + min(i, n%parts), (n + parts - 1 - i) / parts
}

func (s split) padded() int {
	_, largest := share(s.Length, s.comm.Size, 0)
	return s.Outer * largest * s.Inner
}

func (s split) part(all kernel.Buffer, i int) kernel.Buffer {
	_, size := share(s.Length, s.comm.Size, i)
	return all.Slice(i*s.padded(), s.Outer*size*s.Inner)
}

// cut copies the i-th part out of the whole.
func (s split) cut(whole, part kernel.Buffer, i int) kernel.StridedCopy {
	start, size := share(s.Length, s.comm.Size, i)
	return kernel.StridedCopy{
		Shape: []int{s.Outer, size * s.Inner}, SrcStrides: []int{s.Length * s.Inner, 1}, DstStrides: []int{size * s.Inner, 1},
		Src: whole.From(start * s.Inner), Dst: part,
	}
}

func (s split) gather(whole, part kernel.Buffer) kernel.Call {
	return kernel.WithScratch(s.comm.Size*s.padded()*part.Type.Size(), func(scratch kernel.Buffer) kernel.Call {
		all := scratch.As(part.Type)
		mine := all.Slice(s.comm.Rank*s.padded(), s.padded())
		calls := kernel.Sequence{
			kernel.Copy{Src: part, Dst: s.part(all, s.comm.Rank)},
			s.exchange("all-gather", &s.world.traffic.AllGather, all, mine.Bytes(), func(l kernel.Link) error { return l.AllGather(all, mine) }),
		}
		for i := range s.comm.Size {
			c := s.cut(whole, s.part(all, i), i)
			calls = append(calls, kernel.StridedCopy{Shape: c.Shape, SrcStrides: c.DstStrides, DstStrides: c.SrcStrides, Src: c.Dst, Dst: c.Src})
		}
		return calls
	})
}

func (s split) reduceScatter(part, whole kernel.Buffer) kernel.Call {
	wide, n := whole.Type.Compute(), s.comm.Size*s.padded()
	bytes := n * wide.Size()
	if wide != whole.Type {
		bytes += n * whole.Type.Size()
	}
	return kernel.WithScratch(bytes, func(scratch kernel.Buffer) kernel.Call {
		all := scratch.Slice(0, n*wide.Size()).As(wide)
		stored, mine := scratch.Slice(bytes-n*whole.Type.Size(), n*whole.Type.Size()).As(whole.Type), all.Slice(s.comm.Rank*s.padded(), s.padded())
		var calls kernel.Sequence
		for i := range s.comm.Size {
			calls = append(calls, s.cut(whole, s.part(stored, i), i))
		}
		if wide != whole.Type {
			calls = append(calls, kernel.Cast{Src: stored, Dst: all})
		}
		return append(calls,
			s.exchange("reduce-scatter", &s.world.traffic.ReduceScatter, all, all.Bytes(), func(l kernel.Link) error { return l.ReduceScatter(all, mine) }),
			kernel.Cast{Src: s.part(all, s.comm.Rank), Dst: part})
	})
}
