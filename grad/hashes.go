package grad

import (
	"errors"
	"fmt"

	"gorgonia.org/gorgonia"
)

// CheckHashes returns an error if two nodes of g have one hash. Gorgonia's tape
// machine would silently compute one and use it for both. The hash has 32 bits,
// so about one graph of 10,000 nodes in a hundred is hit. The fused ops never
// take a hash that is in use, and this library's machines are right in any case.
func CheckHashes(g *gorgonia.ExprGraph) error {
	if g == nil {
		return errors.New("grad.CheckHashes: the graph is nil")
	}
	seen := map[uint32]*gorgonia.Node{}
	for _, n := range g.AllNodes() {
		if other, ok := seen[n.Hashcode()]; ok && other != n {
			return fmt.Errorf("nodes %s and %s have the same hash, %#x", other.Name(), n.Name(), n.Hashcode())
		}
		seen[n.Hashcode()] = n
	}
	return nil
}
