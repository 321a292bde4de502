package ops

import (
	"fmt"
	"strings"
	"time"
)

// Timing is what one instruction of a machine's program took.
type Timing struct {
	Op string
	// Nodes are those that it computes, by the names that gorgonia.WithName gave them. A gradient
	// is ∂ and the name of its node. A node with no name is # and its ID.
	Nodes []string
	Time  time.Duration
	// Bytes is the size of its operands, and Flops the arithmetic of its matrix products.
	Bytes int
	Flops float64
	// Share is the least time that those could take, over Time. The limits are the speeds
	// of a large copy and of a large product; work that fits a cache can beat the first.
	Share float64
}

// Profile has a Timing for each instruction of a run, in order.
type Profile []Timing

// String gives a table.
func (p Profile) String() string {
	var text strings.Builder
	var total time.Duration
	fmt.Fprintf(&text, "%10s %10s %6s  %s\n", "ms", "MiB", "limit", "nodes = op")
	for _, t := range p {
		fmt.Fprintf(&text, "%10.3f %10.3f %5.0f%%  %s = %s\n", t.Time.Seconds()*1e3, float64(t.Bytes)/(1<<20), 100*t.Share, strings.Join(t.Nodes, ", "), t.Op)
		total += t.Time
	}
	fmt.Fprintf(&text, "%10.3f in all\n", total.Seconds()*1e3)
	return text.String()
}
