package op

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Shard says that an op's scores or logits are part of a larger tensor. The zero Shard does not.
type Shard struct {
	Op           string // the name of the sharded op
	Whole, Start []int
	kernel.Sharding
	Collective *adapter.Collective // nil if the op does not communicate
}

// name is the op's name in errors.
func (s Shard) name(unsharded string) string { return cmp.Or(s.Op, unsharded) }

// locate returns the shape of the whole tensor, and where in it a shard begins.
func (s Shard) locate(shard []int) (whole, start []int) {
	if s.Whole == nil {
		return shard, make([]int, len(shard))
	}
	return s.Whole, s.Start
}
