package kernel

// Formula is straight-line code for one element of each of some tensors. Terms refer to earlier ones by their index.
type Formula struct {
	Terms   []Term
	Results []int // the term that each output receives
}

// Identity is the formula of a copy.
var Identity = Formula{Terms: []Term{{Kind: InputTerm}}, Results: []int{0}}

// TermKind says what a term does.
type TermKind uint8

// The kinds of term.
const (
	InputTerm      TermKind = iota // is an element of input Func
	ConstantTerm                   // is Value
	UnaryTerm                      // applies UnaryFunc(Func) to one argument
	BinaryTerm                     // applies BinaryFunc(Func) to two
	ActivationTerm                 // applies Activation(Func) to as many as that takes
	RoundTerm                      // rounds one argument to Type(Func), a half type
	SelectTerm                     // is its second argument where its first is not 0, and elsewhere its third
)

// Term is one value of a formula. Arguments that it does not take are 0.
type Term struct {
	Kind  TermKind
	Func  int
	Args  [3]int
	Value float64
}

// Arity is the number of arguments that t takes.
func (t Term) Arity() int {
	switch t.Kind {
	case UnaryTerm, RoundTerm:
		return 1
	case BinaryTerm:
		return 2
	case SelectTerm:
		return 3
	case ActivationTerm:
		return [...]int{GELU: 1, GELUGrad: 2, SwiGLU: 2, SwiGLUGrad: 3}[t.Func]
	default:
		return 0
	}
}

// Layout says where each of a run of elements lies in a buffer. The run is taken as a row-major
// tensor of Shape, and a stride of 0 repeats. The zero Layout is packed: element i lies at i.
type Layout struct{ Shape, Strides []int }

// Packed reports whether l is the zero Layout.
func (l Layout) Packed() bool { return len(l.Shape) == 0 }

// Map evaluates a formula for every element of the outputs, in one pass over memory.
//
// The outputs are equally long, and packed unless OutLayouts says otherwise. Each input has a layout for that many elements. All are
// floating-point, and computed in one type: so either all are Float64, or none is. Terms stay in
// that type, and a result is rounded once, as it is stored. An output may be the very memory of a
// packed input whose elements are as large; every input is read before any output is written there.
// An element's bits do not depend on where it lies, nor on the number of threads.
type Map struct {
	Formula
	Layouts []Layout
	In, Out []Buffer
	// OutLayouts, if set, has one for each output: packed, or a matrix whose rows are packed and lie
	// apart. Such matrices may lie side by side, and nothing between their rows is written.
	OutLayouts []Layout
}

// OutLayout is the layout of output i.
func (c Map) OutLayout(i int) Layout {
	if c.OutLayouts == nil {
		return Layout{}
	}
	return c.OutLayouts[i]
}

// Len is the number of elements of each output.
func (c Map) Len() int { return c.outputLen(0) }

func (c Map) outputLen(i int) int {
	if l := c.OutLayout(i); !l.Packed() {
		return Product(l.Shape)
	}
	return c.Out[i].Len
}

// MaxMapOperands bounds the inputs and the outputs of a Map together, and MaxMapTerms its terms.
const (
	MaxMapOperands = 24
	MaxMapTerms    = 128
)

func (c Map) dataType() Type { return c.Out[0].Type }

// Task is a call that a back end has prepared. It is cheap to run, as often as wanted, but by one goroutine at a time.
type Task func() error

// Preparer is a back end that can do ahead of time all that a call needs but the work itself.
type Preparer interface {
	Prepare(op string, c Call) (Task, error)
}
