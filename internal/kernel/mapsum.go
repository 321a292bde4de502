package kernel

import "slices"

// MapAndSum is a Map that also adds up the rows of some outputs, which are packed, as they are stored,
// without reading them back from memory. Such a sum is the gradient of an operand that was broadcast.
type MapAndSum struct {
	Map
	// Sums has one buffer for each output: absent, or of its type or the one that it is computed in.
	// Those that are present, at least one, are as long as a row.
	Sums []Buffer
}

// Width is the length of a row.
func (c MapAndSum) Width() int { return c.Sums[slices.IndexFunc(c.Sums, Buffer.Present)].Len }

// Reduction is the sum of output i, as a call of its own.
func (c MapAndSum) Reduction(i int) Reduce {
	return Reduce{Lines: Lines{Outer: 1, Length: c.Out[i].Len / c.Width(), Inner: c.Width()}, X: c.Out[i], Y: c.Sums[i]}
}
