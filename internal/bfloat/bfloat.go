// Package bfloat defines the bfloat16 scalar: the upper half of a float32.
package bfloat

import (
	"math"
	"strconv"
)

// BFloat16 is the bits of a bfloat16 number.
type BFloat16 uint16

// From rounds v to the nearest bfloat16, and a tie to even.
func From(v float32) BFloat16 {
	bits := math.Float32bits(v)
	if v != v {
		const quiet = 0x40 // a payload in the lower half alone would leave an infinity
		return BFloat16(bits>>16 | quiet)
	}
	return BFloat16((bits + 0x7fff + bits>>16&1) >> 16)
}

// Float32 returns the value of b, exactly.
func (b BFloat16) Float32() float32 { return math.Float32frombits(uint32(b) << 16) }

func (b BFloat16) String() string { return strconv.FormatFloat(float64(b.Float32()), 'g', -1, 32) }
