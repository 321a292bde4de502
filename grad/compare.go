package grad

import (
	"fmt"
	"math"
	"strings"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops/half"
)

// Tolerance bounds the error of each element in two ways, and both must hold:
//
//	|got − want| ≤ Absolute + Relative·|want|
//	|got − want| ≤ OfLargest·max|want|
//
// The second keeps a tensor of small numbers, such as a long row of
// probabilities, from passing as all zeros. It is left out if OfLargest is 0, or
// if all of want is too near 0 to have a scale.
type Tolerance struct{ Absolute, Relative, OfLargest float64 }

// ToleranceFor is what this library holds its ops of type dt to.
func ToleranceFor(dt tensor.Dtype) Tolerance {
	switch dt {
	case tensor.Float64:
		return Tolerance{Absolute: 1e-12, Relative: 1e-10, OfLargest: 1e-10}
	case half.Float16: // two units in the last place
		return Tolerance{Absolute: 0x1p-9, Relative: 0x1p-9, OfLargest: 0x1p-9}
	case half.BFloat16:
		return Tolerance{Absolute: 0x1p-6, Relative: 0x1p-6, OfLargest: 0x1p-6}
	default:
		return Tolerance{Absolute: 1e-6, Relative: 1e-5, OfLargest: 1e-5}
	}
}

// Finding is the worst element of one comparison.
type Finding struct {
	What      string
	Index     int // in row-major order; −1 for a comparison of no one element
	Got, Want float64
	// Excess is the error over what is allowed, so more than 1 fails. NaN or an
	// infinity on one side alone gives +Inf.
	Excess float64
}

// OK reports whether the element is within tolerance.
func (f Finding) OK() bool { return f.Excess <= 1 }

func (f Finding) String() string {
	where := ""
	if f.Index >= 0 {
		where = fmt.Sprintf(", element %d", f.Index)
	}
	return fmt.Sprintf("%s%s: got %.9g, want %.9g (%.3g of the allowed error)", f.What, where, f.Got, f.Want, f.Excess)
}

// Report lists the findings of a check.
type Report []Finding

// Worst is the finding with the largest excess.
func (r Report) Worst() (worst Finding) {
	for i, f := range r {
		if i == 0 || f.Excess > worst.Excess {
			worst = f
		}
	}
	return worst
}

func (r Report) String() string {
	lines := make([]string, len(r))
	for i, f := range r {
		lines[i] = f.String()
	}
	return strings.Join(lines, "\n")
}

// roundingNoise is what float64 arithmetic leaves of a result that is exactly 0.
const roundingNoise = 1e-14

// Compare returns the worst element of got. NaN matches only NaN.
func Compare(what string, got, want []float64, t Tolerance) Finding {
	if len(got) != len(want) {
		return Finding{what + ", number of elements", -1, float64(len(got)), float64(len(want)), math.Inf(1)}
	}
	largest := 0.0
	for _, w := range want {
		if a := math.Abs(w); a > largest && !math.IsInf(a, 0) {
			largest = a
		}
	}
	limit := math.Inf(1)
	if t.OfLargest > 0 && largest > roundingNoise {
		limit = t.OfLargest * largest
	}
	worst := Finding{What: what}
	for i, w := range want {
		if e := excess(got[i], w, min(t.Absolute+t.Relative*math.Abs(w), limit)); i == 0 || e > worst.Excess {
			worst = Finding{what, i, got[i], w, e}
		}
	}
	return worst
}

func excess(got, want, allowed float64) float64 {
	if got == want || math.IsNaN(got) && math.IsNaN(want) {
		return 0
	}
	if e := math.Abs(got-want) / allowed; !math.IsNaN(e) {
		return e
	}
	return math.Inf(1)
}
