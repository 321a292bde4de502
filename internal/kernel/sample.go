package kernel

import (
	"fmt"
	"math"
)

// Sample draws one of Classes ids from each of Rows rows of Logits. A row's results must depend
// only on its own logits, seed and settings.
type Sample struct {
	Rows, Classes int
	Logits        Buffer
	Seeds         Buffer // an integer for each row

	// These are optional, and have a number for each row. See [SampleSettings].
	Temperature, TopK, TopP, MinP, Penalty Buffer
	// History has for each row the ids that Penalty falls on. A negative one ends them.
	History Buffer

	// IDs is Int32. It gets −1 for a row with NaN or +Inf, or with nothing but −Inf.
	IDs Buffer
	// LogProbs gets the log-softmax of the row as it was given, at the id, in the type that Logits is computed in.
	LogProbs Buffer
}

func (c Sample) dataType() Type { return c.Logits.Type }

// SampleSettings are those of one row, in the order in which they apply.
type SampleSettings struct {
	Penalty     float64 // 0 and 1 are off
	Temperature float64 // 0 takes the likeliest
	TopK        int64   // 0 is off
	TopP        float64 // 0 and 1 are off
	MinP        float64 // 0 is off
}

// Check reports a setting that is out of range.
func (s SampleSettings) Check() error {
	switch {
	case !(s.Penalty >= 0 && s.Penalty <= math.MaxFloat32):
		return fmt.Errorf("RepetitionPenalty is %v; want a finite number, 0 or more", s.Penalty)
	case !(s.Temperature >= 0 && s.Temperature <= math.MaxFloat32):
		return fmt.Errorf("Temperature is %v; want a finite number, 0 or more", s.Temperature) //nolint:staticcheck // a field's name
	case s.TopK < 0:
		return fmt.Errorf("TopK is %d; want 0 or more", s.TopK)
	case !(s.TopP >= 0 && s.TopP <= 1):
		return fmt.Errorf("TopP is %v; want 0 to 1", s.TopP)
	case !(s.MinP >= 0 && s.MinP <= 1):
		return fmt.Errorf("MinP is %v; want 0 to 1", s.MinP)
	}
	return nil
}

// Uniform turns a seed into a number in [0, 1), by SplitMix64's mixing function, so that
// even consecutive seeds give independent draws.
func Uniform(seed uint64) float64 {
	x := (seed + 1) * 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return float64((x^x>>31)>>11) / (1 << 53)
}
