package ops_test

import (
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
)

// The steps by which the search grows a graph.

// soundness says where a step is right without a rewrite.
type soundness int

const (
	soundNowhere soundness = iota
	soundIfPlanned
	soundButOnLisp
	soundEverywhere
)

type sketchMove struct {
	name        string
	sound       soundness
	least, most int // the ranks that it takes
	apply       func(s *sketch, x twin) twin
}

func (s *sketch) note(args ...any) {
	for _, arg := range args {
		s.steps[len(s.steps)-1] += fmt.Sprint(" ", arg)
	}
}

func (s *sketch) shape(rank int) (shape []int) {
	for range rank {
		shape = append(shape, []int{1, 2, 2, 3, 3, 4}[s.IntN(6)])
	}
	return shape
}

// shaped is an earlier node of a shape, or a new input.
func (s *sketch) shaped(shape ...int) twin {
	found := slices.DeleteFunc(slices.Concat(s.inputs, s.made), func(x twin) bool { return !slices.Equal(x.Shape(), shape) || isTwoFaced(x) })
	if len(found) == 0 || s.IntN(4) == 0 {
		return s.input(shape...)
	}
	x := found[s.IntN(len(found))]
	s.note("with", x.ID())
	return x
}

// beside is another operand for an elementwise op.
func (s *sketch) beside(x twin) twin {
	switch s.IntN(6) {
	case 0:
		s.note("constant")
		return s.constant([]float64{0.5, 1, 2}[s.IntN(3)])
	case 1:
		s.note("scalar")
		return s.shaped()
	default:
		return s.shaped(x.Shape()...)
	}
}

func (s *sketch) unary(op func(*node) (*node, error), f func(*cell) *cell, x twin) twin {
	return s.holding(must(op(x.node)), s.each(x.cells, f))
}

func (s *sketch) binary(op func(a, b *node) (*node, error), f func(a, b *cell) *cell, a, b twin) twin {
	return s.build(must(op(a.node, b.node)), func(i []int) *cell { return f(a.at(i...), b.at(i...)) })
}

func (s *sketch) add(a, b twin) twin { return s.binary(gorgonia.Add, s.plus, a, b) }
func (s *sketch) mul(a, b twin) twin { return s.binary(gorgonia.HadamardProd, s.times, a, b) }

func (s *sketch) positive(x twin) twin {
	return s.add(s.unary(gorgonia.Square, func(c *cell) *cell { return s.times(c, c) }, x), s.constant(0.5))
}

// fresh is a node that no op has been applied to, for those that Gorgonia would merge.
func (s *sketch) fresh(x twin) twin { return s.mul(x, s.input(x.Shape()...)) }

func (s *sketch) sumAll(x twin) twin {
	return s.holding(must(gorgonia.Sum(x.node)), []*cell{s.sum(1, x.cells...)})
}

func (s *sketch) axis(x twin) int {
	axis := s.IntN(x.Dims())
	s.note("axis", axis)
	return axis
}

func (s *sketch) reduce(op func(*node, ...int) (*node, error), f func([]*cell) *cell, x twin) twin {
	axes := s.Perm(x.Dims())[:1+s.IntN(x.Dims())*s.IntN(2)]
	slices.Sort(axes)
	s.note(axes)
	return s.build(must(op(x.node, slices.Clone(axes)...)), func(i []int) *cell { return f(s.line(x, i, axes...)) })
}

func (s *sketch) broadcast(op func(a, b *node, left, right []byte) (*node, error), f func(a, b *cell) *cell, x twin) twin {
	var pattern []byte
	var short []int
	full := x.Shape()
	for axis, first := 0, s.IntN(x.Dims()); axis < x.Dims(); axis++ {
		if axis == first || s.IntN(3) == 0 {
			pattern, full[axis] = append(pattern, byte(axis)), 1
		} else {
			short = append(short, full[axis])
		}
	}
	bias := s.shaped([][]int{short, full}[s.IntN(2)]...)
	s.note(pattern, bias.Shape())
	return s.build(must(op(x.node, bias.node, nil, pattern)), func(i []int) *cell {
		offset := 0
		for axis, n := range full {
			offset = offset*n + i[axis]%n
		}
		return f(x.at(i...), bias.cells[offset])
	})
}

func (s *sketch) reshape(op func(*node, tensor.Shape) (*node, error), x twin) twin {
	shape := x.Shape()
	s.Shuffle(len(shape), func(i, j int) { shape[i], shape[j] = shape[j], shape[i] })
	if len(shape) > 1 && s.IntN(2) == 0 {
		shape = append([]int{shape[0] * shape[1]}, shape[2:]...)
	} else if len(shape) < 4 {
		shape = slices.Insert(shape, s.IntN(len(shape)+1), 1)
	}
	return s.holding(must(op(x.node, shape)), x.cells)
}

func (s *sketch) transpose(x twin, order ...int) twin {
	return s.build(must(gorgonia.Transpose(x.node, slices.Clone(order)...)), func(i []int) *cell {
		from := make([]int, len(i))
		for axis := range i {
			from[order[axis]] = i[axis]
		}
		return x.at(from...)
	})
}

// product is n, the product of the matrices in the last two axes of a and b.
func (s *sketch) product(n *node, a, b twin) twin {
	last := a.Dims() - 1
	return s.build(n, func(i []int) *cell {
		return s.dot(s.line(a, i[:last], last), s.line(b, append(slices.Clone(i[:last-1]), i[last]), last-1))
	})
}

// window is the cells of an image under a pool's window at i, with nil for padding.
func (s *sketch) window(x twin, i, kernel, pad, stride []int) (cells []*cell) {
	for _, k := range s.indices(kernel...) {
		row, column := i[2]*stride[0]+k[0]-pad[0], i[3]*stride[1]+k[1]-pad[1]
		if row >= 0 && row < x.Shape()[2] && column >= 0 && column < x.Shape()[3] {
			cells = append(cells, x.at(i[0], i[1], row, column))
		} else {
			cells = append(cells, nil)
		}
	}
	return cells
}

func (s *sketch) geometry(x twin) (kernel, pad, stride []int) {
	for _, n := range x.Shape()[2:] {
		k := 1 + s.IntN(n)
		kernel, pad, stride = append(kernel, k), append(pad, s.IntN(k/2+1)), append(stride, 1+s.IntN(2))
	}
	s.note(kernel, pad, stride)
	return kernel, pad, stride
}

func (s *sketch) pool(op func(*node, tensor.Shape, []int, []int) (*node, error), f func(inside []*cell, window int) *cell, x twin) twin {
	kernel, pad, stride := s.geometry(x)
	return s.build(must(op(x.node, kernel, pad, stride)), func(i []int) *cell {
		return f(slices.DeleteFunc(s.window(x, i, kernel, pad, stride), func(c *cell) bool { return c == nil }), kernel[0]*kernel[1])
	})
}

func (s *sketch) indexInput(n, choices int) (*node, []int) {
	ids := make([]int, n)
	for i := range ids {
		ids[i] = s.IntN(choices)
	}
	return leaf(s.graph, fmt.Sprint("ids ", len(s.steps)), labelsOf(ids, n)), ids
}

func (s *sketch) softMaxBy(op func(*node, ...int) (*node, error), f func([]*cell) []*cell, x twin) twin {
	axis := s.axis(x)
	return s.alongLines(must(op(x.node, axis)), x, axis, f)
}

func (s *sketch) logOf(p twin) twin { return s.unary(gorgonia.Log, s.log, p) }

func sketchMoves() []sketchMove {
	type unaryOp = func(*node) (*node, error)
	type binaryOp = func(a, b *node) (*node, error)
	function := func(name string, sound soundness, op unaryOp, f func(x float64) (y, dy float64)) sketchMove {
		return sketchMove{name, sound, 0, 5, func(s *sketch, x twin) twin {
			if y, _ := f(-1); math.IsNaN(y) || math.IsInf(y, 0) || name == "Inverse" {
				x = s.positive(x)
			}
			return s.unary(op, func(c *cell) *cell { return s.of(f, c) }, x)
		}}
	}
	arithmetic := func(name string, op binaryOp, f func(s *sketch, a, b *cell) *cell) sketchMove {
		return sketchMove{name, soundButOnLisp, 0, 5, func(s *sketch, a twin) twin {
			b := s.beside(a)
			if s.IntN(2) == 0 {
				a, b = b, a
				s.note("swapped")
			}
			if name == "Div" && b.Op() == nil || name == "Div" && len(b.cells[0].args) > 0 {
				b = s.positive(b)
			}
			return s.binary(op, func(a, b *cell) *cell { return f(s, a, b) }, a, b)
		}}
	}
	sigmoid := func(x float64) float64 { return 1 / (1 + math.Exp(-x)) }
	return []sketchMove{
		function("Tanh", soundEverywhere, gorgonia.Tanh, func(x float64) (float64, float64) { return math.Tanh(x), 1 - math.Pow(math.Tanh(x), 2) }),
		function("Sigmoid", soundEverywhere, gorgonia.Sigmoid, func(x float64) (float64, float64) { return sigmoid(x), sigmoid(x) * sigmoid(-x) }),
		function("Exp", soundEverywhere, gorgonia.Exp, func(x float64) (float64, float64) { return math.Exp(x), math.Exp(x) }),
		function("Expm1", soundEverywhere, gorgonia.Expm1, func(x float64) (float64, float64) { return math.Expm1(x), math.Exp(x) }),
		function("Softplus", soundEverywhere, gorgonia.Softplus, func(x float64) (float64, float64) { return math.Log1p(math.Exp(x)), sigmoid(x) }),
		function("Sin", soundEverywhere, gorgonia.Sin, math.Sincos),
		function("Cos", soundEverywhere, gorgonia.Cos, func(x float64) (float64, float64) { return math.Cos(x), -math.Sin(x) }),
		function("Neg", soundEverywhere, gorgonia.Neg, func(x float64) (float64, float64) { return -x, -1 }),
		function("Square", soundEverywhere, gorgonia.Square, func(x float64) (float64, float64) { return x * x, 2 * x }),
		function("Cube", soundEverywhere, gorgonia.Cube, func(x float64) (float64, float64) { return x * x * x, 3 * x * x }),
		function("Log", soundButOnLisp, gorgonia.Log, func(x float64) (float64, float64) { return math.Log(x), 1 / x }),
		function("Log1p", soundButOnLisp, gorgonia.Log1p, func(x float64) (float64, float64) { return math.Log1p(x), 1 / (1 + x) }),
		function("Log2", soundNowhere, gorgonia.Log2, func(x float64) (float64, float64) { return math.Log2(x), 1 / (x * math.Ln2) }),
		function("Sqrt", soundButOnLisp, gorgonia.Sqrt, func(x float64) (float64, float64) { return math.Sqrt(x), 0.5 / math.Sqrt(x) }),
		function("Inverse", soundButOnLisp, gorgonia.Inverse, func(x float64) (float64, float64) { return 1 / x, -1 / (x * x) }),
		function("InverseSqrt", soundNowhere, gorgonia.InverseSqrt, func(x float64) (float64, float64) { return 1 / math.Sqrt(x), -0.5 * math.Pow(x, -1.5) }),
		function("ops.GELU", soundEverywhere, ops.GELU, func(x float64) (float64, float64) {
			phi := math.Erfc(-x/math.Sqrt2) / 2
			return x * phi, phi + x*math.Exp(-x*x/2)/math.Sqrt(2*math.Pi)
		}),
		arithmetic("Add", gorgonia.Add, (*sketch).plus),
		arithmetic("Sub", gorgonia.Sub, (*sketch).minus),
		arithmetic("HadamardProd", gorgonia.HadamardProd, (*sketch).times),
		arithmetic("Div", gorgonia.HadamardDiv, (*sketch).over),
		{"residual", soundEverywhere, 0, 5, func(s *sketch, x twin) twin { return s.add(x, s.shaped(x.Shape()...)) }},
		{"Abs", soundEverywhere, 0, 5, func(s *sketch, x twin) twin {
			return s.unary(gorgonia.Abs, func(c *cell) *cell { return s.max([]*cell{c, s.sum(-1, c)}) }, x)
		}},
		{"Rectify", soundEverywhere, 0, 5, func(s *sketch, x twin) twin {
			return s.unary(gorgonia.Rectify, func(c *cell) *cell { return s.max([]*cell{c, s.fixed(0)}) }, x)
		}},
		{"Pow", soundButOnLisp, 0, 5, func(s *sketch, x twin) twin {
			return s.binary(gorgonia.Pow, func(a, b *cell) *cell { return s.exp(s.times(s.log(a), b)) }, s.positive(x), s.beside(x))
		}},
		{"Pow of 1 − x", soundNowhere, 0, 5, func(s *sketch, x twin) twin {
			return s.binary(gorgonia.Pow, func(a, _ *cell) *cell { return s.times(a, a) }, s.binary(gorgonia.Sub, s.minus, s.constant(1), x), s.constant(2))
		}},
		{"MaxBetween", soundButOnLisp, 1, 5, func(s *sketch, x twin) twin {
			return s.binary(gorgonia.MaxBetween, func(a, b *cell) *cell { return s.max([]*cell{a, b}) }, x, s.shaped(x.Shape()...))
		}},
		{"MinBetween", soundButOnLisp, 1, 5, func(s *sketch, x twin) twin {
			least := func(a, b *cell) *cell { return s.minus(s.plus(a, b), s.max([]*cell{a, b})) }
			return s.binary(gorgonia.MinBetween, least, x, s.shaped(x.Shape()...))
		}},
		{"Dropout of nothing", soundNowhere, 1, 5, func(s *sketch, x twin) twin {
			x = s.fresh(x)
			return s.holding(must(gorgonia.Dropout(x.node, 0)), x.cells)
		}},
		{"Sum", soundIfPlanned, 1, 5, func(s *sketch, x twin) twin {
			return s.reduce(gorgonia.Sum, func(line []*cell) *cell { return s.sum(1, line...) }, x)
		}},
		{"Mean", soundIfPlanned, 1, 5, func(s *sketch, x twin) twin { return s.reduce(gorgonia.Mean, s.mean, x) }},
		{"Max", soundNowhere, 1, 5, func(s *sketch, x twin) twin { return s.reduce(gorgonia.Max, s.max, x) }},
		{"BroadcastAdd", soundNowhere, 1, 4, func(s *sketch, x twin) twin { return s.broadcast(gorgonia.BroadcastAdd, s.plus, x) }},
		{"BroadcastHadamardProd", soundNowhere, 1, 4, func(s *sketch, x twin) twin { return s.broadcast(gorgonia.BroadcastHadamardProd, s.times, x) }},
		{"one bias twice", soundIfPlanned, 2, 2, func(s *sketch, x twin) twin {
			bias := s.shaped(x.Shape()[1])
			biased := func(x twin) twin {
				return s.build(must(gorgonia.BroadcastAdd(x.node, bias.node, nil, []byte{0})), func(i []int) *cell { return s.plus(x.at(i...), bias.cells[i[1]]) })
			}
			return s.mul(biased(x), biased(s.shaped(x.Shape()...)))
		}},
		{"Reshape", soundIfPlanned, 1, 5, func(s *sketch, x twin) twin { return s.reshape(gorgonia.Reshape, x) }},
		{"Transpose", soundEverywhere, 2, 5, func(s *sketch, x twin) twin {
			order := s.Perm(x.Dims())
			s.note(order)
			return s.transpose(x, order...)
		}},
		{"Slice", soundNowhere, 1, 5, func(s *sketch, x twin) twin {
			axis := s.axis(x)
			start := s.IntN(x.Shape()[axis])
			end, step := start+1+s.IntN(x.Shape()[axis]-start), 1
			if x.Shape()[axis] == 4 && s.IntN(2) == 0 {
				start, end, step = 0, 4, 2
			}
			s.note(start, end, step)
			var cells []*cell
			for i, index := range s.indices(x.Shape()...) {
				if at := index[axis]; at >= start && at < end && (at-start)%step == 0 {
					cells = append(cells, x.cells[i])
				}
			}
			return s.holding(must(gorgonia.Slice(x.node, append(make([]tensor.Slice, axis), gorgonia.S(start, end, step))...)), cells)
		}},
		{"Concat", soundNowhere, 1, 5, func(s *sketch, x twin) twin {
			axis, parts, nodes := s.axis(x), []twin{x}, gorgonia.Nodes{x.node}
			for range s.IntN(3) {
				shape := x.Shape()
				shape[axis] = []int{shape[axis], 1, 2}[s.IntN(3)]
				part := s.shaped(shape...)
				parts, nodes = append(parts, part), append(nodes, part.node)
			}
			return s.build(must(gorgonia.Concat(axis, nodes...)), func(i []int) *cell {
				rest := parts
				for ; i[axis] >= rest[0].Shape()[axis]; rest = rest[1:] {
					i[axis] -= rest[0].Shape()[axis]
				}
				return rest[0].at(i...)
			})
		}},
		{"ByIndices", soundNowhere, 1, 5, func(s *sketch, x twin) twin {
			axis := s.axis(x)
			n, ids := s.indexInput(1+s.IntN(3), x.Shape()[axis])
			return s.build(must(gorgonia.ByIndices(x.node, n, axis)), func(i []int) *cell {
				i[axis] = ids[i[axis]]
				return x.at(i...)
			})
		}},
		{"Mul", soundNowhere, 2, 2, func(s *sketch, x twin) twin {
			w := s.shaped(x.Shape()[1], s.shape(1)[0])
			s.note(w.Shape())
			return s.product(must(gorgonia.Mul(x.node, w.node)), x, w)
		}},
		{"Mul by a vector", soundNowhere, 1, 2, func(s *sketch, x twin) twin {
			last := x.Dims() - 1
			v := s.shaped(x.Shape()[last])
			return s.build(must(gorgonia.Mul(x.node, v.node)), func(i []int) *cell { return s.dot(s.line(x, i, last), v.cells) })
		}},
		{"BatchedMatMul", soundNowhere, 3, 4, func(s *sketch, x twin) twin {
			w := s.shaped(append(slices.Delete(x.Shape(), x.Dims()-2, x.Dims()-1), s.shape(1)...)...)
			return s.product(must(gorgonia.BatchedMatMul(x.node, w.node)), x, w)
		}},
		{"Tensordot", soundNowhere, 2, 4, func(s *sketch, x twin) twin {
			axes := s.Perm(x.Dims())[:2]
			w, kept := s.shaped(x.Shape()[axes[1]], s.shape(1)[0], x.Shape()[axes[0]]), x.Dims()-2
			return s.build(must(gorgonia.Tensordot(axes, []int{2, 0}, x.node, w.node)), func(i []int) *cell {
				return s.dot(s.line(x, i[:kept], axes...), s.line(w, i[kept:], 2, 0))
			})
		}},
		{"MaxPool2D", soundNowhere, 4, 4, func(s *sketch, x twin) twin {
			return s.pool(gorgonia.MaxPool2D, func(inside []*cell, _ int) *cell { return s.max(inside) }, x)
		}},
		{"AveragePool2D", soundNowhere, 4, 4, func(s *sketch, x twin) twin {
			return s.pool(gorgonia.AveragePool2D, func(inside []*cell, window int) *cell { return s.sum(1/float64(window), inside...) }, x)
		}},
		{"GlobalAveragePool2D", soundNowhere, 4, 4, func(s *sketch, x twin) twin {
			return s.build(must(gorgonia.GlobalAveragePool2D(x.node)), func(i []int) *cell { return s.mean(s.line(x, i[:2], 2, 3)) })
		}},
		{"Upsample2D", soundButOnLisp, 4, 4, func(s *sketch, x twin) twin {
			return s.build(must(gorgonia.Upsample2D(x.node, 2)), func(i []int) *cell { return x.at(i[0], i[1], i[2]/2, i[3]/2) })
		}},
		{"Conv2d", soundNowhere, 4, 4, func(s *sketch, x twin) twin {
			kernel, pad, stride := s.geometry(x)
			filter := s.shaped(s.shape(1)[0], x.Shape()[1], kernel[0], kernel[1])
			return s.build(must(gorgonia.Conv2d(x.node, filter.node, kernel, pad, stride, nil)), func(i []int) *cell {
				var under []*cell
				for channel := range x.Shape()[1] {
					under = append(under, s.window(x, []int{i[0], channel, i[2], i[3]}, kernel, pad, stride)...)
				}
				under = s.each(under, func(c *cell) *cell { return map[bool]*cell{true: s.fixed(0), false: c}[c == nil] })
				return s.dot(under, s.line(filter, i[1:2], 1, 2, 3))
			})
		}},
		{"GroupNorm", soundNowhere, 4, 4, func(s *sketch, x twin) twin {
			channels := x.Shape()[1]
			groups := 2 - channels%2
			gain, bias, width := s.shaped(1, channels, 1, 1), s.shaped(1, channels, 1, 1), len(x.cells)/x.Shape()[0]/groups
			var normalised []*cell
			for group := range slices.Chunk(x.cells, width) {
				mean := s.mean(group)
				centred := s.each(group, func(c *cell) *cell { return s.minus(c, mean) })
				scale := s.power(s.plus(s.sum(1/float64(width), s.dot(centred, centred)), s.fixed(0.5)), -0.5)
				normalised = append(normalised, s.each(centred, func(c *cell) *cell { return s.times(c, scale) })...)
			}
			return s.build(must(gorgonia.GroupNorm(x.node, gain.node, bias.node, groups, channels, 0.5)), func(i []int) *cell {
				return s.plus(s.times(twin{x.node, normalised}.at(i...), gain.at(i...)), bias.at(i...))
			})
		}},
		{"Sparsemax", soundNowhere, 1, 5, func(s *sketch, x twin) twin { return s.softMaxBy(gorgonia.Sparsemax, s.sparsemax, s.fresh(x)) }},
		{"SoftMax", soundIfPlanned, 1, 5, func(s *sketch, x twin) twin { return s.softMaxBy(gorgonia.SoftMax, s.softMax, s.fresh(x)) }},
		{"LogSoftMax", soundIfPlanned, 1, 5, func(s *sketch, x twin) twin {
			return s.fresh(s.softMaxBy(gorgonia.LogSoftMax, s.logSoftMax, s.fresh(x)))
		}},
		{"a SoftMax that is used and read, and then its Log", soundNowhere, 1, 5, func(s *sketch, x twin) twin {
			p := s.softMaxBy(gorgonia.SoftMax, s.softMax, s.fresh(x))
			s.fresh(p)
			s.read(p)
			return s.fresh(s.logOf(p))
		}},
		{"entropy", soundNowhere, 1, 5, func(s *sketch, x twin) twin {
			p := s.softMaxBy(gorgonia.SoftMax, s.softMax, s.fresh(x))
			s.doubtful = true
			if s.IntN(2) == 0 {
				return s.mul(p, s.binary(gorgonia.Sub, s.minus, s.logOf(p), s.input(x.Shape()...)))
			}
			return s.mul(s.logOf(p), p)
		}},
		{"a softmax from its parts", soundNowhere, 1, 4, func(s *sketch, x twin) twin {
			axis := s.axis(x)
			less := func(op func(a, b *node, left, right []byte) (*node, error), reduce func(*node, ...int) (*node, error), x *node) *node {
				return must(op(x, must(reduce(x, axis)), nil, []byte{byte(axis)}))
			}
			exps := must(gorgonia.Exp(less(gorgonia.BroadcastSub, gorgonia.Max, x.node)))
			return s.alongLines(less(gorgonia.BroadcastHadamardDiv, gorgonia.Sum, exps), x, axis, s.softMax)
		}},
		{"cross-entropy", soundNowhere, 1, 4, func(s *sketch, x twin) twin {
			targets := s.shaped(x.Shape()...)
			terms := s.mul(targets, s.logOf(s.softMaxBy(gorgonia.SoftMax, s.softMax, s.fresh(x))))
			return s.reduce(gorgonia.Mean, s.mean, terms)
		}},
		{"attention", soundNowhere, 3, 4, func(s *sketch, q twin) twin {
			last := q.Dims() - 1
			shape, order := q.Shape(), []int{0, 1, 2, 3}[:q.Dims()]
			shape[last-1], order[last-1], order[last] = s.shape(1)[0], last, last-1
			k, v := s.transpose(s.shaped(shape...), order...), s.shaped(shape...)
			scores := s.mul(s.product(must(gorgonia.BatchedMatMul(q.node, k.node)), q, k), s.constant(0.5))
			scores = s.add(scores, s.input(scores.Shape()...))
			p := s.alongLines(must(gorgonia.SoftMax(scores.node, last)), scores, last, s.softMax)
			return s.product(must(gorgonia.BatchedMatMul(p.node, v.node)), p, v)
		}},
		{"a vector beside a column", soundNowhere, 1, 1, func(s *sketch, x twin) twin {
			if len(x.cells) == 1 { // Gorgonia panics
				return s.fresh(x)
			}
			column := s.shaped(len(x.cells), 1)
			return s.build(must(gorgonia.Sub(x.node, column.node)), func(i []int) *cell { return s.minus(x.cells[i[0]], column.cells[i[0]]) })
		}},
		{"ops.SoftMax", soundEverywhere, 1, 5, func(s *sketch, x twin) twin { return s.softMaxBy(ops.SoftMax, s.softMax, x) }},
		{"ops.LogSoftMax", soundEverywhere, 1, 5, func(s *sketch, x twin) twin { return s.softMaxBy(ops.LogSoftMax, s.logSoftMax, x) }},
		{"Log of ops.SoftMax", soundEverywhere, 1, 5, func(s *sketch, x twin) twin { return s.logOf(s.softMaxBy(ops.SoftMax, s.softMax, x)) }},
		{"Log of a moved ops.SoftMax", soundIfPlanned, 1, 5, func(s *sketch, x twin) twin {
			p := s.softMaxBy(ops.SoftMax, s.softMax, x)
			switch s.IntN(4) {
			case 0:
				return s.logOf(s.reshape(gorgonia.Reshape, p))
			case 1:
				return s.logOf(s.reshape(ops.Reshape, s.transpose(p, s.Perm(p.Dims())...)))
			case 2:
				return s.logOf(s.mul(s.positive(s.shaped(p.Shape()...)), p))
			}
			return s.mul(p, s.logOf(p))
		}},
		{"ops.Reshape", soundEverywhere, 1, 5, func(s *sketch, x twin) twin { return s.reshape(ops.Reshape, x) }},
		{"ops.Add", soundEverywhere, 0, 5, func(s *sketch, x twin) twin { return s.binary(ops.Add, s.plus, x, s.shaped(x.Shape()...)) }},
		{"ops.LogSumExp", soundEverywhere, 1, 5, func(s *sketch, x twin) twin {
			axis := s.axis(x)
			return s.build(must(ops.LogSumExp(x.node, axis)), func(i []int) *cell { return s.logSumExp(s.line(x, i, axis)) })
		}},
		{"the maximum of ops.SoftMaxStats", soundEverywhere, 1, 5, func(s *sketch, x twin) twin {
			axis := s.axis(x)
			top, _, err := ops.SoftMaxStats(x.node, axis)
			return s.build(must(top, err), func(i []int) *cell { return s.max(s.line(x, slices.Delete(i, axis, axis+1), axis)) })
		}},
		{"ops.RMSNorm", soundEverywhere, 1, 5, func(s *sketch, x twin) twin {
			last := x.Dims() - 1
			gain := s.shaped(x.Shape()[last])
			return s.alongLines(must(ops.RMSNorm(x.node, gain.node, 0.5)), x, last, func(row []*cell) (y []*cell) {
				scale := s.power(s.plus(s.sum(1/float64(len(row)), s.dot(row, row)), s.fixed(0.5)), -0.5)
				for i, c := range row {
					y = append(y, s.times(s.times(c, scale), gain.cells[i]))
				}
				return y
			})
		}},
		{"the loss of ops.CrossEntropyParts", soundEverywhere, 2, 2, func(s *sketch, x twin) twin {
			n, labels := s.indexInput(x.Shape()[0], x.Shape()[1])
			var logs []*cell
			for row, label := range labels {
				logs = append(logs, s.logSoftMax(s.line(x, []int{row}, 1))[label])
			}
			return s.holding(get(ops.CrossEntropyParts(x.node, n)).Loss, []*cell{s.sum(-1, s.mean(logs))})
		}},
	}
}
