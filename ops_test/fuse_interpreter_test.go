package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The search's reference: arithmetic on single float64 numbers, differentiated in reverse.
// It shares no code with Gorgonia or the kernels.

// cell is one number. An input has no f.
type cell struct {
	args           []*cell
	f              func(x []float64) (y float64, partials []float64)
	partials       []float64
	value, adjoint float64
}

// twin is a node with the cells that it should hold.
type twin struct {
	*node
	cells []*cell
}

func (x twin) values() (values []float64) {
	for _, c := range x.cells {
		values = append(values, c.value)
	}
	return values
}

// sketch is a graph that is being drawn, and its reference.
type sketch struct {
	*rand.Rand
	graph        *gorgonia.ExprGraph
	dt           tensor.Dtype
	cells        []*cell
	inputs, made []twin
	reads        []*twinRead
	steps        []string
	doubtful     bool // Gorgonia has made one node of two things, so a warning is due
	nearKink     bool // rounding may decide a comparison
}

type twinRead struct {
	of  twin
	got gorgonia.Value
}

func (s *sketch) cell(f func(x []float64) (float64, []float64), args ...*cell) *cell {
	c := &cell{args: args, f: f}
	s.cells = append(s.cells, c)
	return c
}

// evaluate gives the inputs new values, and every cell its value and its gradient.
// It reports whether those are tame enough to compare.
func (s *sketch) evaluate(cost *cell) bool {
	for _, x := range s.inputs {
		for i, v := range rounded(s.dt, normals(s.Rand, len(x.cells), 1)) {
			x.cells[i].value = v
		}
	}
	for _, c := range s.cells {
		c.adjoint = 0
		if c.f != nil {
			x := make([]float64, len(c.args))
			for i, arg := range c.args {
				x[i] = arg.value
			}
			c.value, c.partials = c.f(x)
		}
	}
	cost.adjoint = 1
	for _, c := range slices.Backward(s.cells) {
		for i, arg := range c.args {
			arg.adjoint += c.adjoint * c.partials[i]
		}
		if !(math.Abs(c.value) < 300 && math.Abs(c.adjoint) < 300) {
			return false
		}
	}
	return !s.nearKink
}

func (s *sketch) compares(a, b float64) { s.nearKink = s.nearKink || math.Abs(a-b) < 1e-4 }

func (s *sketch) fixed(v float64) *cell {
	return s.cell(func([]float64) (float64, []float64) { return v, nil })
}

// of applies a function, given with its derivative.
func (s *sketch) of(f func(x float64) (y, dy float64), x *cell) *cell {
	return s.cell(func(x []float64) (float64, []float64) {
		y, dy := f(x[0])
		return y, []float64{dy}
	}, x)
}

func (s *sketch) exp(x *cell) *cell {
	return s.of(func(x float64) (float64, float64) { return math.Exp(x), math.Exp(x) }, x)
}

func (s *sketch) log(x *cell) *cell {
	return s.of(func(x float64) (float64, float64) { return math.Log(x), 1 / x }, x)
}

func (s *sketch) power(x *cell, p float64) *cell {
	return s.of(func(x float64) (float64, float64) { return math.Pow(x, p), p * math.Pow(x, p-1) }, x)
}

func (s *sketch) sum(factor float64, terms ...*cell) *cell {
	return s.cell(func(x []float64) (float64, []float64) { return factor * total(x), repeated(factor, len(x)) }, terms...)
}

func (s *sketch) plus(a, b *cell) *cell  { return s.sum(1, a, b) }
func (s *sketch) minus(a, b *cell) *cell { return s.sum(1, a, s.sum(-1, b)) }
func (s *sketch) over(a, b *cell) *cell  { return s.times(a, s.power(b, -1)) }
func (s *sketch) times(a, b *cell) *cell {
	return s.cell(func(x []float64) (float64, []float64) { return x[0] * x[1], []float64{x[1], x[0]} }, a, b)
}

func (s *sketch) mean(x []*cell) *cell { return s.sum(1/float64(len(x)), x...) }

func (s *sketch) dot(a, b []*cell) *cell {
	var terms []*cell
	for i := range a {
		terms = append(terms, s.times(a[i], b[i]))
	}
	return s.sum(1, terms...)
}

// max shares its gradient among the places that hold the largest cell. Other ties are too close to call.
func (s *sketch) max(args []*cell) *cell {
	return s.cell(func(x []float64) (float64, []float64) {
		top, partials := slices.Max(x), make([]float64, len(x))
		first := slices.Index(x, top)
		for i, v := range x {
			if first >= 0 && args[i] == args[first] {
				partials[i] = 1
			} else {
				s.compares(v, top)
			}
		}
		ties := total(partials)
		return top, mapped(partials, func(_ int, p float64) float64 { return p / ties })
	}, args...)
}

func (s *sketch) each(x []*cell, f func(*cell) *cell) (y []*cell) {
	for _, c := range x {
		y = append(y, f(c))
	}
	return y
}

func (s *sketch) logSumExp(x []*cell) *cell { return s.log(s.sum(1, s.each(x, s.exp)...)) }

func (s *sketch) logSoftMax(x []*cell) []*cell {
	norm := s.logSumExp(x)
	return s.each(x, func(c *cell) *cell { return s.minus(c, norm) })
}

func (s *sketch) softMax(x []*cell) []*cell { return s.each(s.logSoftMax(x), s.exp) }

// sparsemax subtracts the threshold at which what is left above 0 sums to 1.
func (s *sketch) sparsemax(x []*cell) []*cell {
	threshold := s.cell(func(x []float64) (float64, []float64) {
		sorted, best := slices.Sorted(slices.Values(x)), math.Inf(-1)
		kept := 0.0
		for i := range sorted {
			if t := (total(sorted[i:]) - 1) / float64(len(x)-i); t > best {
				best, kept = t, float64(len(x)-i)
			}
		}
		return best, mapped(x, func(_ int, v float64) float64 { return max(0, math.Copysign(1/kept, v-best)) })
	}, x...)
	return s.each(x, func(c *cell) *cell { return s.max([]*cell{s.minus(c, threshold), s.fixed(0)}) })
}

// indices lists the places of a shape, in order.
func (*sketch) indices(shape ...int) [][]int {
	all := make([][]int, kernel.Product(shape))
	for i := range all {
		for axis, stride := range kernel.PackedStrides(shape) {
			all[i] = append(all[i], i/stride%shape[axis])
		}
	}
	return all
}

// at repeats the axes of size 1.
func (x twin) at(index ...int) *cell {
	offset := 0
	for axis, n := range x.Shape() {
		offset *= n
		if n > 1 {
			offset += index[axis]
		}
	}
	return x.cells[offset]
}

// line is the cells along some axes, at a place of the others.
func (s *sketch) line(x twin, others []int, axes ...int) (line []*cell) {
	var lengths []int
	for _, axis := range axes {
		lengths = append(lengths, x.Shape()[axis])
	}
	for _, along := range s.indices(lengths...) {
		index, rest := make([]int, x.Dims()), others
		for axis := range index {
			if i := slices.Index(axes, axis); i >= 0 {
				index[axis] = along[i]
			} else {
				index[axis], rest = rest[0], rest[1:]
			}
		}
		line = append(line, x.at(index...))
	}
	return line
}

// holding pairs a node with its cells.
func (s *sketch) holding(n *node, cells []*cell) twin {
	if len(cells) != kernel.Product(n.Shape()) {
		panic(fmt.Sprintf("%v has shape %v; want %d elements", n, n.Shape(), len(cells)))
	}
	s.made = append(s.made, twin{n, cells})
	return twin{n, cells}
}

func (s *sketch) build(n *node, at func(index []int) *cell) twin {
	var cells []*cell
	for _, index := range s.indices(n.Shape()...) {
		cells = append(cells, at(index))
	}
	return s.holding(n, cells)
}

// alongLines is n, which maps each line of x along an axis to another.
func (s *sketch) alongLines(n *node, x twin, axis int, f func([]*cell) []*cell) twin {
	lines := map[string][]*cell{}
	return s.build(n, func(index []int) *cell {
		others := slices.Delete(slices.Clone(index), axis, axis+1)
		key := fmt.Sprint(others)
		if lines[key] == nil {
			lines[key] = f(s.line(x, others, axis))
		}
		return lines[key][index[axis]]
	})
}

func (s *sketch) input(shape ...int) twin {
	x := twin{leaf(s.graph, fmt.Sprint("input ", len(s.inputs)), valueOf(s.dt, nil, shape...)), nil}
	for range kernel.Product(shape) {
		x.cells = append(x.cells, s.cell(nil))
	}
	s.inputs = append(s.inputs, x)
	return x
}

func (s *sketch) constant(v float64) twin {
	return twin{s.graph.AddNode(gorgonia.NewConstant(valueOf(s.dt, []float64{v}).Data())), []*cell{s.fixed(v)}}
}

func (s *sketch) read(x twin) {
	r := &twinRead{of: x}
	gorgonia.Read(x.node, &r.got)
	s.reads = append(s.reads, r)
}
