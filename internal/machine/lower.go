package machine

import (
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// callFunc gives the kernel of a native op, from its operands and its result.
type callFunc = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call

// lowering is a native op on its way to a kernel. A rule that cannot serve it
// leaves call nil, and the op then runs on the host.
type lowering struct {
	node    *Node
	reads   gorgonia.Nodes
	over    *Node
	scratch []int // the lengths of temporary buffers, which follow the operands
	call    callFunc
}

// rules maps Gorgonia's op types to kernels.
var rules = map[string]func(*lowering){
	"elemUnaryOp":       lowerUnary,
	"elemBinOp":         lowerBinary,
	"linAlgBinOp":       lowerProduct,
	"sumOp":             lowerReduction,
	"maxOp":             lowerReduction,
	"softmaxOp":         lowerSoftMax,
	"softmaxDiffOp":     lowerSoftMaxGrad,
	"byIndicesOp":       lowerByIndices,
	"byIndicesOpDiffOp": lowerByIndicesGrad,
	"reshapeOp":         lowerReshape,
	"repeatOp":          lowerRepeat,
	"transposeOp":       lowerTranspose,
	"sliceOp":           lowerSlice,
	"sliceIncrOp":       lowerSliceGrad,
	"concatOp":          lowerConcat,
}

// lower returns the work of n, with a nil Call if it must run on the host.
func (c *compiler) lower(n *Node) (work adapter.Step, scratch []int) {
	if work, ok := adapter.StepOf(n, func(n *Node) bool { return c.needed[n] }); ok {
		return work, nil
	}
	work = adapter.Step{Name: n.Op().String(), Label: n.Op().String(), Reads: native.Children(n), Writes: gorgonia.Nodes{n}}
	l := &lowering{node: n, reads: work.Reads}
	if rule, ok := rules[native.Kind(n)]; ok {
		rule(l)
	}
	if l.call != nil {
		work.Reads, work.Over = l.reads, l.over
		work.Call = func(reads, writes []kernel.Buffer) kernel.Call {
			last := len(writes) - 1
			return l.call(append(reads, writes[:last]...), writes[last])
		}
	}
	return work, l.scratch
}

func size(n *Node) int { return kernel.Product(n.Shape()) }

// floats reports whether the node and these operands are all of one floating-point type.
func (l *lowering) floats(operands ...*Node) bool {
	return value.SpecOf(l.node).Type().IsFloat() &&
		!slices.ContainsFunc(operands, func(n *Node) bool { return n.Dtype() != l.node.Dtype() })
}

// In the order of kernel.UnaryFunc and kernel.BinaryFunc.
var (
	unaryNames = strings.Fields("abs sign ceil floor sin cos exp ln log2 neg square sqrt inv invSqrt " +
		"cube tanh sigmoid log1p expm1 softplus")
	binaryNames = strings.Fields("+ - ⊙ ÷ ^ < > <= >= == !=")
)

func lowerUnary(l *lowering) {
	if f := slices.Index(unaryNames, l.node.Op().String()); f >= 0 && l.floats(l.reads...) {
		l.elementwise(kernel.Term{Kind: kernel.UnaryTerm, Func: f})
	}
}

func lowerBinary(l *lowering) {
	symbol, _, _ := strings.Cut(l.node.Op().String(), " ")
	f := slices.Index(binaryNames, symbol)
	if f < 0 || !l.floats(l.reads...) {
		return
	}
	l.elementwise(kernel.Term{Kind: kernel.BinaryTerm, Func: f, Args: [3]int{0, 1}})
}

// elementwise applies one term to the operands, each of which is as large as the node or is one element.
func (l *lowering) elementwise(term kernel.Term) {
	var m kernel.Map
	for i, operand := range l.reads {
		var layout kernel.Layout
		if size(operand) != size(l.node) {
			layout = kernel.Layout{Shape: []int{size(l.node)}, Strides: []int{0}}
		}
		if !layout.Packed() && size(operand) != 1 {
			return
		}
		m.Layouts = append(m.Layouts, layout)
		m.Terms = append(m.Terms, kernel.Term{Kind: kernel.InputTerm, Func: i})
	}
	m.Results = []int{len(m.Terms)}
	m.Terms = append(m.Terms, term)
	l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
		return kernel.Map{Formula: m.Formula, Layouts: m.Layouts, In: in, Out: []kernel.Buffer{out}}
	}
}

func lowerProduct(l *lowering) {
	if p, ok := native.Product(l.node); ok && l.floats(l.reads...) {
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
			p.A, p.B, p.C = in[0], in[1], out
			return p
		}
	}
}

// lowerReduction reduces each run of adjacent axes in turn, the last first.
func lowerReduction(l *lowering) {
	shape, along := l.reads[0].Shape(), native.Ints(l.node, "along")
	reduced := func(axis int) bool { return axis >= 0 && (len(along) == 0 || slices.Contains(along, axis)) }
	var passes []kernel.Lines
	for axis, inner := len(shape)-1, 1; axis >= 0; {
		if !reduced(axis) {
			axis, inner = axis-1, inner*shape[axis]
			continue
		}
		length := 1
		for ; reduced(axis); axis-- {
			length *= shape[axis]
		}
		passes = append(passes, kernel.Lines{Outer: kernel.Product(shape[:axis+1]), Length: length, Inner: inner})
	}
	if !l.floats(l.reads...) || len(passes) == 0 || passes[len(passes)-1].Count() != size(l.node) {
		return
	}
	for _, lines := range passes[:len(passes)-1] {
		l.scratch = append(l.scratch, lines.Count())
	}
	isMax := native.Kind(l.node) == "maxOp"
	l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
		var calls kernel.Sequence
		in = append(in, out)
		for i, lines := range passes {
			calls = append(calls, kernel.Reduce{Lines: lines, Max: isMax, X: in[i], Y: in[i+1]})
		}
		return calls
	}
}

func (l *lowering) softMaxLines() (lines kernel.Lines, log, ok bool) {
	axis, ok := native.SoftMaxAxis(l.node)
	if !ok || !l.floats(l.reads...) {
		return lines, false, false
	}
	return kernel.Along(l.node.Shape(), axis), native.Bool(l.node, "isLog"), true
}

func lowerSoftMax(l *lowering) {
	if lines, log, ok := l.softMaxLines(); ok {
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
			return kernel.SoftMax{Lines: lines, Scale: 1, Log: log, X: in[0], Y: out}
		}
	}
}

func lowerSoftMaxGrad(l *lowering) {
	if lines, log, ok := l.softMaxLines(); ok {
		l.reads, l.over = l.reads[1:], l.reads[2]
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
			return kernel.SoftMaxGrad{Lines: lines, Scale: 1, Log: log, Y: in[0], DY: in[1], DX: out}
		}
	}
}

// gatherWidth is the row length of a ByIndices on axis 0, or 0 if it is anything else.
func (l *lowering) gatherWidth(table, ids, rows *Node) int {
	if native.Int(l.node, "axis") != 0 || table.IsScalar() || !l.floats(table, rows) || !value.SpecOf(ids).Type().IsIndex() {
		return 0
	}
	if width := size(table) / table.Shape()[0]; width*size(ids) == size(rows) {
		return width
	}
	return 0
}

func lowerByIndices(l *lowering) {
	if width := l.gatherWidth(l.reads[0], l.reads[1], l.node); width > 0 {
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
			return kernel.Gather{Width: width, Table: in[0], IDs: in[1], Y: out}
		}
	}
}

func lowerByIndicesGrad(l *lowering) {
	if width := l.gatherWidth(l.node, l.reads[2], l.reads[1]); width > 0 {
		l.reads = l.reads[1:]
		l.call = func(in []kernel.Buffer, out kernel.Buffer) kernel.Call {
			return kernel.GatherGrad{Width: width, DY: in[0], IDs: in[1], DTable: out}
		}
	}
}
