// Package ops provides fused, differentiable ops for Gorgonia graphs: the
// softmax family, cross-entropy, KL divergence, segment GEMM, attention, the rest of a
// transformer, and elementwise ops and selections, in float32, float64 and the types
// of package half.
//
// The ops work on Gorgonia's own machines, among its own ops, with nothing to
// register. Package cuda runs the same graph on a GPU. Inputs may have any rank
// and may be views or lazy transposes.
//
// An op keeps its output's memory from run to run, so a value that is held
// across runs changes: clone what must last. For the same reason a graph belongs
// to one goroutine at a time.
//
// The environment variable FUSEGRAD_CPU (portable, neon, avx2, avx512 or amx) caps the
// instruction set, and the build tag purego leaves out all assembly.
package ops

import "gorgonia.org/gorgonia"

// Node is a node of a Gorgonia graph.
type Node = gorgonia.Node
