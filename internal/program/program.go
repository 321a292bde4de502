// Package program is a graph's work as data: a list of instructions over values, and the passes
// that rewrite it. It knows neither Gorgonia nor any device.
//
// The passes that change products (JoinProducts, UseStrides and AddEpilogues) or take in a sum (FuseSumsIntoMaps
// and FuseSumsIntoNormGradients) may change how sums are ordered and where they are rounded. No other pass changes a bit of any result.
package program

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Role says who needs a value.
type Role int

// The roles.
const (
	Temporary Role = iota // only instructions do
	Input                 // it is set before each run
	Constant              // it is set once
	Result                // the user does, after the run
)

// Value is a packed tensor. At most one instruction writes it.
type Value struct {
	Name  string
	Type  kernel.Type
	Shape []int
	Role  Role
	// External says that it has memory outside the arena.
	External bool
}

// Len is the number of elements.
func (v *Value) Len() int { return kernel.Product(v.Shape) }

// Bytes is the size in memory.
func (v *Value) Bytes() int { return v.Len() * v.Type.Size() }

// Op is what an instruction computes. Call must have no effect of its own: passes call it to look at the work.
type Op interface {
	fmt.Stringer
	Call(reads, writes []kernel.Buffer) kernel.Call
}

// Instruction applies an op to values.
type Instruction struct {
	Op            Op
	Reads, Writes []*Value
	// Over is the read whose memory the last write may take, if any. A Map needs none.
	Over *Value
	// Nodes names the nodes of the graph that it computes.
	Nodes []string
	// Ordered says that running it has effects or draws on state. Such instructions
	// keep their order and are never repeated; one that writes nothing is never dropped.
	Ordered bool
}

// Program is instructions in the order in which they run. A pass leaves its argument as it is.
type Program []Instruction

// overwritable lists the reads whose memory write i may take, once nothing else needs them.
func (in Instruction) overwritable(i int) (reads []*Value) {
	write := in.Writes[i]
	m, isMap := in.Op.(Map)
	for j, read := range in.Reads {
		allowed := read == in.Over && i == len(in.Writes)-1
		if isMap {
			allowed = m.Views[j].plain() && read.Len() == write.Len()
		}
		readOnce := slices.Index(in.Reads, read) == j && !slices.Contains(in.Reads[j+1:], read)
		if allowed && readOnce && read.Bytes() == write.Bytes() {
			reads = append(reads, read)
		}
	}
	return reads
}

// renamed returns in with each operand replaced.
func (in Instruction) renamed(replace func(*Value) *Value) Instruction {
	in.Reads, in.Writes = slices.Clone(in.Reads), slices.Clone(in.Writes)
	for _, operands := range [][]*Value{in.Reads, in.Writes} {
		for i, v := range operands {
			operands[i] = replace(v)
		}
	}
	if in.Over != nil {
		in.Over = replace(in.Over)
	}
	return in
}

// uses tells where in a program each value is written and read.
type uses struct {
	writer  map[*Value]int
	readers map[*Value][]int // ascending, without repeats
}

func usesOf(p Program) uses {
	u := uses{map[*Value]int{}, map[*Value][]int{}}
	for i, in := range p {
		u.add(i, in)
	}
	return u
}

func (u uses) add(i int, in Instruction) {
	for _, v := range in.Writes {
		u.writer[v] = i
	}
	for _, v := range in.Reads {
		if at, found := slices.BinarySearch(u.readers[v], i); !found {
			u.readers[v] = slices.Insert(u.readers[v], at, i)
		}
	}
}

func (u uses) remove(i int, in Instruction) {
	for _, v := range in.Writes {
		delete(u.writer, v)
	}
	for _, v := range in.Reads {
		if at, found := slices.BinarySearch(u.readers[v], i); found {
			u.readers[v] = slices.Delete(u.readers[v], at, at+1)
		}
	}
}

// lastRead is the position of v's last reader, or −1.
func (u uses) lastRead(v *Value) int {
	if readers := u.readers[v]; len(readers) > 0 {
		return readers[len(readers)-1]
	}
	return -1
}

// distinct returns values without repeats.
func distinct(values []*Value) (once []*Value) {
	for _, v := range values {
		if !slices.Contains(once, v) {
			once = append(once, v)
		}
	}
	return once
}

func bytesOf(values []*Value) (n int) {
	for _, v := range values {
		n += v.Bytes()
	}
	return n
}
