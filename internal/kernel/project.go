package kernel

// MostProjections bounds the Parts of a Project.
const MostProjections = 3

// Project multiplies X, which is Rows × K, by the weights of each of Parts. It is the product of generation:
// the bits of a row's results must depend on no other row, nor on Rows.
//
// A back end may read the weights, the adapters, Slots and the places of Attention before the calls ahead of
// this one have finished. So none of those calls may write them.
type Project struct {
	Rows, K    int
	Transposed bool // the weights are K × N, and not N × K
	X          Buffer
	Parts      []Projection

	// These are as in LowRank, if any part has an adapter.
	Rank  int
	Slots Buffer

	// At most one of these follows. It takes the projections, rounded to the type of X, and no part has a Y.

	// Gated receives the SwiGLU of two parts, of which the first is the gate.
	Gated Buffer
	// Norm is of one part, plus Addends[0] if that is present. Only then does it have an X, to receive the sum.
	Norm *Norm
	// Attention has a Length of 1, and three parts for its Q, K and V.
	Attention *CachedAttention

	// These are optional, and apply to the queries and the keys of Attention, in this order.
	HeadNorms HeadNorms
	Rotation  *Rotate // its tables have a row for each of Rows
}

// HeadNorms is an RMS norm of each head of queries and of keys. The gains are as in Norm.
type HeadNorms struct {
	Epsilon            float64
	QueryGain, KeyGain Buffer
}

// Projection is one matrix of a Project. All its buffers have the type of X, but Y may have the one that X is computed in.
type Projection struct {
	N        int
	Weights  Buffer
	Bias     Buffer // optional
	Down, Up Buffer // optional: as in LowRank
	Y        Buffer
}

// Columns is the sum of the parts' widths.
func (c *Project) Columns() (n int) {
	for _, part := range c.Parts {
		n += part.N
	}
	return n
}

// RankStep divides the Rank of a LowRank.
const RankStep = 8

// LowRank sets each row of Y to that of Base, plus that of X times Down[slot]ᵀ·Up[slot]. Down has a Rank × K matrix
// for each slot, and Up a Rank × N one. Slots has an Int32 for each row, and slot 0 stands for no adapter.
// It runs only as a part of the Project that gives Base.
type LowRank struct {
	Rank                        int
	Base, X, Down, Up, Slots, Y Buffer
}

func (c Project) dataType() Type { return c.X.Type }
func (c LowRank) dataType() Type { return c.X.Type }
