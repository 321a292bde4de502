package kernel

// Sequence is its calls, one after another.
type Sequence []Call

// RunOn runs the calls until one fails.
func (s Sequence) RunOn(b Backend, op string) error {
	for _, c := range s {
		if err := b.Run(op, c); err != nil {
			return err
		}
	}
	return nil
}

// PrepareOn prepares each call, and gives the task that runs them in order.
func (s Sequence) PrepareOn(p Preparer, op string) (Task, error) {
	tasks := make([]Task, len(s))
	for i, c := range s {
		task, err := p.Prepare(op, c)
		if err != nil {
			return nil, err
		}
		tasks[i] = task
	}
	return func() error {
		for _, task := range tasks {
			if err := task(); err != nil {
				return err
			}
		}
		return nil
	}, nil
}

// Invalid stands for a call that could not be made. Running it gives Err.
type Invalid struct{ Err error }

// Copy copies Src to Dst, which is as long. It does nothing if they are one buffer.
type Copy struct{ Src, Dst Buffer }

// Cast rounds Src into Dst, of the same length. Both are floating-point.
type Cast struct{ Src, Dst Buffer }

// Fill sets every element of Dst, a floating-point buffer, to Value.
type Fill struct {
	Value float64
	Dst   Buffer
}

// StridedCopy copies the elements of Shape between two layouts. Strides count
// elements; a source stride of 0 repeats.
type StridedCopy struct {
	Shape, SrcStrides, DstStrides []int
	Src, Dst                      Buffer
}

// PackedStrides are the strides of a row-major tensor without gaps.
func PackedStrides(shape []int) []int {
	strides := make([]int, len(shape))
	for i, n := len(shape)-1, 1; i >= 0; i-- {
		strides[i] = n
		n *= shape[i]
	}
	return strides
}

// Reduce sets each line's Y to its sum, or to its maximum. Y has the type of X, or the one that X is computed in.
type Reduce struct {
	Lines
	Max  bool
	X, Y Buffer
}

// UnaryFunc is a function applied to each element.
type UnaryFunc int

// The unary functions.
const (
	Abs UnaryFunc = iota
	Sign
	Ceil
	Floor
	Sin
	Cos
	Exp
	Log
	Log2
	Neg
	Square
	Sqrt
	Inverse
	InverseSqrt
	Cube
	Tanh
	Sigmoid
	Log1p
	Expm1
	Softplus
)

// BinaryFunc is a function applied to each pair of elements. Comparisons give 1 or 0.
type BinaryFunc int

// The binary functions.
const (
	Add BinaryFunc = iota
	Sub
	Mul
	Div
	Pow
	Less
	Greater
	LessEqual
	GreaterEqual
	Equal
	NotEqual
	Maximum // NaN if either is, and +0 is above −0
	Minimum // likewise
)

func (Sequence) dataType() Type      { return 0 }
func (c Copy) dataType() Type        { return c.Dst.Type }
func (c Fill) dataType() Type        { return c.Dst.Type }
func (c StridedCopy) dataType() Type { return c.Dst.Type }
func (c Reduce) dataType() Type      { return c.X.Type }
func (Invalid) dataType() Type       { return 0 }
func (c Cast) dataType() Type        { return c.Dst.Type }
