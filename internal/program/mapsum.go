package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// FuseSumsIntoMaps has a Map add up the rows of its outputs, where a bias's gradient would read them again. No pass
// can see into the Map afterwards. The terms are added in another order than by a sum of its own, so the last bits may differ.
func FuseSumsIntoMaps(p Program) Program {
	e := editor{slices.Clone(p), usesOf(p)}
	for i, in := range p {
		if in.computeType() != 0 && !in.Op.(Map).isIdentity() { // a copy has kernels of its own
			e.takeSums(i)
		}
	}
	return e.finished()
}

// Smaller matrices have too little work for a part of their rows, and mostly stay in a cache.
const fewestRowsToSum, shortestRowToSum = 64, 64

func (e editor) takeSums(i int) {
	in := e.Program[i]
	op := mapAndSum{Map: in.Op.(Map), summed: make([]bool, len(in.Writes))}
	var sums []*Value
	nodes := slices.Clone(in.Nodes)
	for k, out := range in.Writes {
		found := slices.IndexFunc(e.readers[out], func(at int) bool {
			width, ok := e.Program[at].rowSumOf(out)
			large := ok && width >= shortestRowToSum && out.Len() >= fewestRowsToSum*width
			return large && (len(sums) == 0 || sums[0].Len() == width)
		})
		if found < 0 {
			continue
		}
		at := e.readers[out][found]
		op.summed[k] = true
		sums, nodes = append(sums, e.Program[at].Writes[0]), append(nodes, e.Program[at].Nodes...)
		e.set(at, Instruction{})
	}
	if len(sums) == 0 {
		return
	}
	joined := Instruction{Op: op, Reads: in.Reads, Writes: slices.Concat(sums, in.Writes), Nodes: nodes}
	for _, v := range in.overwritable(len(in.Writes) - 1) {
		if v.Role == Temporary && e.lastRead(v) == i {
			joined.Over = v
		}
	}
	e.set(i, joined)
}

// mapAndSum writes the sums, and then the Map's outputs.
type mapAndSum struct {
	Map
	summed []bool // of each output
}

func (m mapAndSum) String() string { return m.Map.String() + "+sum" }

// Call implements Op.
func (m mapAndSum) Call(reads, writes []kernel.Buffer) kernel.Call {
	sums, outputs := writes[:len(writes)-len(m.summed)], writes[len(writes)-len(m.summed):]
	c := kernel.MapAndSum{Map: m.Map.Call(reads, outputs).(kernel.Map), Sums: make([]kernel.Buffer, len(outputs))}
	for i, summed := range m.summed {
		if summed {
			c.Sums[i], sums = sums[0], sums[1:]
		}
	}
	return c
}
