package ops

import (
	"fmt"
	"math"
)

const defaultScratchLimit = 32 << 20

// invalid is the error of an op's arguments.
func invalid(op string, err error) error { return fmt.Errorf("%s: %w", op, err) }

// within checks a number that must be in [low, high].
func within(what string, v, low, high float64, want string) error {
	if !(v >= low && v <= high) {
		return fmt.Errorf("%s is %v; want %s", what, v, want)
	}
	return nil
}

func finite(what string, v float64) error {
	return within(what, v, -math.MaxFloat32, math.MaxFloat32, "a finite number")
}
