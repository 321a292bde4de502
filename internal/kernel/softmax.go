package kernel

// Lines views a packed tensor as Outer × Length × Inner. A line is the Length
// elements, Inner apart, that one softmax or reduction covers. Per-line results
// are packed Outer × Inner, and statistics have the type that the line is computed in.
type Lines struct {
	Outer, Length, Inner int
	Pitch                int // between the rows of a loss's tile, if they are not packed
	Planning
}

// Along returns the lines of shape that run along axis.
func Along(shape []int, axis int) Lines {
	return Lines{Outer: Product(shape[:axis]), Length: shape[axis], Inner: Product(shape[axis+1:])}
}

// Count is the number of lines.
func (l Lines) Count() int { return l.Outer * l.Inner }

// Size is the number of elements.
func (l Lines) Size() int { return l.Outer * l.Length * l.Inner }

// Product is the number of elements of a shape: 1 for a scalar.
func Product(shape []int) int {
	n := 1
	for _, d := range shape {
		n *= d
	}
	return n
}

// CeilDiv is a/b, rounded up.
func CeilDiv(a, b int) int { return (a + b - 1) / b }

// RoundUp is the least multiple of step that is n or more.
func RoundUp(n, step int) int { return CeilDiv(n, step) * step }

// EvenParts is the size, rounded up to a multiple of step, of as few equal parts of n as are no larger than most.
func EvenParts(n, most, step int) int { return RoundUp(CeilDiv(n, CeilDiv(n, most)), step) }

// Quotient is how many tensors of a shape n elements make, or 0 if they make no
// whole number or a size is not positive. Dividing cannot overflow, as Product could.
func Quotient(n int, shape []int) int {
	for _, d := range shape {
		if d <= 0 || n%d != 0 {
			return 0
		}
		n /= d
	}
	return n
}

// SoftMax sets Y to the softmax of Scale·X, or to its logarithm.
type SoftMax struct {
	Lines
	Scale float64
	Log   bool
	X, Y  Buffer
}

// SoftMaxGrad is the backward pass of SoftMax. DX may be DY.
type SoftMaxGrad struct {
	Lines
	Scale     float64
	Log       bool
	Y, DY, DX Buffer
}

// Stats sets each line's Max, and the Sum of exp(x − max).
type Stats struct {
	Lines
	X, Max, Sum Buffer
}

// StatsGrad is the backward pass of Stats. Tied maxima share DMax equally.
type StatsGrad struct {
	Lines
	X, Max, Sum, DMax, DSum, DX Buffer
}

// LogSumExp sets each line's Y to log Σ exp(x), and saves its statistics:
// at large magnitudes Y alone has too few digits to give the gradient.
type LogSumExp struct {
	Lines
	X, Y, Max, Sum Buffer
}

// LogSumExpGrad is the backward pass of LogSumExp. A line of −Inf gets 0 if its DY is 0, and otherwise NaN.
type LogSumExpGrad struct {
	Lines
	X, Max, Sum, DY, DX Buffer
}

func (c SoftMax) dataType() Type       { return c.X.Type }
func (c SoftMaxGrad) dataType() Type   { return c.DX.Type }
func (c Stats) dataType() Type         { return c.X.Type }
func (c StatsGrad) dataType() Type     { return c.DX.Type }
func (c LogSumExp) dataType() Type     { return c.X.Type }
func (c LogSumExpGrad) dataType() Type { return c.DX.Type }
