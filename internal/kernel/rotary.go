package kernel

import "fmt"

// Pairing says which elements of a row turn together. Pair j is elements j and j + Pairs, or
// if Interleaved, 2j and 2j + 1. The last Kept elements are in no pair.
type Pairing struct {
	Width, Kept int
	Interleaved bool
}

// Pairs is the number of pairs in a row.
func (p Pairing) Pairs() int { return (p.Width - p.Kept) / 2 }

// Rotate turns the pairs of each row of X, into Y. The tables have a row of Width for each position, in the
// type that X is computed in. Cosines has a pair's cosine in both its places, and 1 for a kept element. Sines has
// the sine negated in the pair's first place, and the sine in its second. Back turns the other way.
type Rotate struct {
	Pairing
	// Sequences, unless 0, cuts X and the tables into so many equal parts. The rows of a part
	// of the tables serve the rows of that part of X by turns.
	Sequences            int
	Back                 bool
	X, Cosines, Sines, Y Buffer
}

// RotaryAngles fills the tables of a Rotate, with one row for each of Positions. Pair j turns by the position times
// Frequencies[j], which are float32 or float64, and its cosine and sine are multiplied by Factor. Angles are taken with
// no rounding that grows with the position. A negative position is a NegativePosition.
type RotaryAngles struct {
	Pairing
	Length                 int // of a sequence, for errors
	Factor                 float64
	Positions, Frequencies Buffer
	Cosines, Sines         Buffer
}

// NegativePosition reports one, and its place.
type NegativePosition struct {
	Value           int64
	Sequence, Token int
}

func (e NegativePosition) Error() string {
	return fmt.Sprintf("position %d, of token %d in row %d, is negative", e.Value, e.Token, e.Sequence)
}

// DocumentPositions sets each of Positions, which are Int32, to how many elements just before it
// in its row of IDs are equal to it.
type DocumentPositions struct {
	Length         int // of a row
	IDs, Positions Buffer
}

func (c Rotate) dataType() Type            { return c.X.Type }
func (c RotaryAngles) dataType() Type      { return c.Cosines.Type }
func (c DocumentPositions) dataType() Type { return c.Positions.Type }
