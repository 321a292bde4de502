package cpu

import "github.com/fusegrad/fusegrad/internal/cpu/simd"

// rowKernels runs microkernels on single rows that are in the cache. Each is as long as the first argument.
type rowKernels[T simd.Float] struct {
	set     *simd.Set[T]
	scratch *scratch[T]
}

func (r rowKernels[T]) run(routine func(*simd.Tile[T]), out, x, y, z []T) {
	s, here := r.scratch, uintptr(address(x))
	s.tile = simd.Tile[T]{
		X: x, Y: y, Z: z, Out: out, A: s.zeros[:], B: s.b[:], C: s.zeros[:], Acc: s.acc[:],
		Rows: 1, Cols: len(out), Next: here, NextToo: here, NextSize: sizeOf[T](),
	}
	routine(&s.tile)
}

func (r rowKernels[T]) swiGLU(out, gate, up []T) { r.run(r.set.SwiGLU.Rows, out, gate, up, nil) }

func (r rowKernels[T]) add(out, x, y []T) { r.run(r.set.Functions.Add[0], out, x, y, nil) }

func (r rowKernels[T]) scale(out, x []T, factor T) {
	r.scratch.b[0] = factor
	r.run(r.set.Affine.Rows, out, x, nil, nil)
}

func (r rowKernels[T]) dot(x, y []T) T {
	r.scratch.acc[0] = 0
	r.run(r.set.Dot.Rows, x, x, y, nil)
	return r.scratch.acc[0]
}
