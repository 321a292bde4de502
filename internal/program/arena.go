package program

import (
	"cmp"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

const alignment = 256

// Block is memory that is in use from one instruction to another, by one value or by several that take it over in turn.
type Block struct {
	Offset, Bytes int
	Values        []*Value
	first, last   int
}

// Arena is where the values that are not external lie. Those that are never needed at the same time may overlap.
type Arena struct {
	Blocks []*Block
	Bytes  int
	// Fixed is the bytes of the inputs, constants and results.
	Fixed int
}

// Intermediate is the bytes that the temporaries add.
func (a Arena) Intermediate() int { return max(a.Bytes-a.Fixed, 0) }

// Plan puts the largest blocks first, each at the lowest offset that is free for its whole life.
func Plan(p Program) Arena {
	a := Arena{Blocks: lifetimes(p)}
	slices.SortStableFunc(a.Blocks, func(x, y *Block) int { return cmp.Compare(y.Bytes, x.Bytes) })
	var placed []*Block // by offset
	for _, b := range a.Blocks {
		for _, other := range placed {
			if other.first > b.last || other.last < b.first {
				continue
			}
			if b.Offset+b.Bytes <= other.Offset {
				break
			}
			b.Offset = max(b.Offset, aligned(other.Offset+other.Bytes))
		}
		at, _ := slices.BinarySearchFunc(placed, b, func(x, y *Block) int { return cmp.Compare(x.Offset, y.Offset) })
		placed = slices.Insert(placed, at, b)
		a.Bytes = max(a.Bytes, b.Offset+b.Bytes)
		for _, v := range b.Values {
			if v.Role != Temporary {
				a.Fixed += v.Bytes()
			}
		}
	}
	return a
}

func aligned(bytes int) int { return kernel.RoundUp(bytes, alignment) }

// lifetimes gives a block to every value that p reads or writes, and that is not external.
func lifetimes(p Program) (blocks []*Block) {
	u, blockOf := usesOf(p), map[*Value]*Block{}
	occupy := func(v *Value, first int, b *Block) {
		if b == nil {
			b = &Block{Bytes: v.Bytes(), first: first}
			blocks = append(blocks, b)
		}
		blockOf[v] = b
		b.Values = append(b.Values, v)
		b.last = max(u.lastRead(v), first)
		if v.Role == Result || v.Role == Constant {
			b.last = len(p)
		}
	}
	for i, in := range p {
		for _, v := range in.Reads {
			if blockOf[v] == nil && !v.External {
				occupy(v, 0, nil)
			}
		}
		for j, v := range in.Writes {
			if v.External {
				continue
			}
			var taken *Block
			for _, read := range in.overwritable(j) {
				if b := blockOf[read]; taken == nil && b != nil && b.last == i && b.Values[len(b.Values)-1] == read {
					taken = b
				}
			}
			occupy(v, i, taken)
		}
	}
	return blocks
}

// peak is the most bytes that are in use at once, which no arena can be below.
func peak(p Program) (most int) {
	changes := make([]int, len(p)+2)
	for _, b := range lifetimes(p) {
		changes[b.first] += b.Bytes
		changes[b.last+1] -= b.Bytes
	}
	inUse := 0
	for _, change := range changes {
		inUse += change
		most = max(most, inUse)
	}
	return most
}
