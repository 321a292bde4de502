package fuse

import (
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
)

// valueFault tells what is wrong with the value of a native op, if anything.
func valueFault(n *node) string {
	switch kind := native.Kind(n); {
	case kind == "softmaxOp":
		return "it gives NaN when rows differ by about 100"
	case (kind == "sumOp" || kind == "maxOp") && reducesWrongly(operand(n, 0).Dims(), native.Ints(n, "along")...):
		return "it is wrong along the inner axes after the second; transpose that axis last"
	case kind == "byIndicesOp" && native.Int(n, "axis") != 0:
		return "it is right only along axis 0"
	case kind == "sliceOp" && lacksLastPlace(n):
		return "its step does not divide its range, so its shape leaves out the last place"
	case kind == "avgPoolOp":
		return "it divides by the width of the image, and not the size of the window"
	case kind == "sparsemaxOp" && native.Int(n, "axis") != -1:
		return "it is right only along its default axis"
	case isUnary(n, "ln") && adapter.IsSoftMax(operand(n, 0)):
		return "it is -Inf wherever a probability underflows; use ops.LogSoftMax"
	default:
		return ""
	}
}

func lacksLastPlace(slice *node) bool {
	s, x := native.SliceOf(slice), operand(slice, 0)
	if s == nil || s.Step() <= 1 {
		return false
	}
	length := x.Shape()[native.Int(slice, "along")]
	return size(slice)/(size(x)/length)*s.Step() < min(s.End(), length)-s.Start()
}

// faultOf is valueFault, with the faults that show once gorgonia.Grad has been called.
func faultOf(n *node) string {
	switch kind := native.Kind(n); {
	case valueFault(n) != "" || hasOwnGradient(n):
		return valueFault(n)
	case isAlias(n) && !isHarmlessAlias(n):
		return "it shares its input's memory, which later ops overwrite"
	case isUnary(n, "invSqrt"), isUnary(n, "log2"), kind == "dropoutOp", kind == "sparsemaxOp" && n.Dims() != 2:
		return "its gradient is wrong"
	case kind == "repeatOp" && reducesWrongly(n.Dims(), native.Int(n, "along")):
		return "its gradient is wrong along axis 2 of four; transpose that axis last"
	case kind == "maxOp" && isFloat(n):
		return "each tied maximum gets the whole gradient"
	case kind == "concatOp" && n.Shape()[native.Int(n, "axis")] > sliceHashPeriod:
		return "parts that start a multiple of 256 apart can get each other's gradient"
	case losesItsBase(n):
		return "gorgonia.Grad destroys the node of its base"
	default:
		return ""
	}
}

// isHarmlessAlias reports whether nothing can write over the memory of alias n, or share its gradient:
// its operand is an input or has no other reader, and its readers only read.
func isHarmlessAlias(n *node) bool {
	onlyRead := []string{"repeatOp", "linAlgBinOp", "transposeOp", "im2colOp", "sizeOp", "readOp"}
	x := operand(n, 0)
	return (len(native.Children(x)) == 0 || !isAlias(x) && !sharesOperand(n)) &&
		!slices.ContainsFunc(native.Readers(n), func(reader *node) bool { return isWork(reader) && !slices.Contains(onlyRead, native.Kind(reader)) })
}

// sharesOperand reports whether another op reads the elements of n's operand.
func sharesOperand(n *node) bool {
	return slices.ContainsFunc(native.Readers(operand(n, 0)), func(reader *node) bool {
		return reader != n && hasValue(reader) && isWork(reader) && !native.ReadsShapeOnly(reader)
	})
}

// reducesWrongly reports whether Gorgonia, which reduces the lowest axis first, ever reduces
// one that has two axes before it and one after. There it takes a wrong stride.
func reducesWrongly(dims int, axes ...int) bool {
	for reduced, axis := range slices.Sorted(slices.Values(axes)) {
		if axis-reduced >= 2 && axis < dims-1 {
			return true
		}
	}
	return false
}

func (r *rewriter) warn() {
	// The Lisp machine cannot differentiate these, so it will not be used.
	noLisp := slices.ContainsFunc(r.stateful, func(n *node) bool {
		_, ok := n.Op().(gorgonia.ADOp)
		return !ok || is(n, "BatchNormOp")
	})
	for _, n := range r.stateful {
		r.report.note(Missed, "", n, "it may keep state, so it and all that it depends on are left as they are")
	}
	for _, n := range inOrder(r.live) {
		if fault := faultOf(n); fault != "" {
			r.report.note(Warning, "", n, "this native op is left, and "+fault)
		} else if !noLisp && (isWrongOnLisp(n) || isAlias(n) && sharesOperand(n)) {
			r.report.note(Warning, "", n, "this native op is left, and the Lisp machine can get its gradient wrong")
		}
	}
	r.warnOfOthers()
}

// warnOfOthers tells of the nodes that Rewrite was not given.
func (r *rewriter) warnOfOthers() {
	const stillRun = "it was not rewritten, so the native nodes that it reads still run; give Rewrite its result too"
	still, gone := needed(r.graph), retiredOf(r.graph)
	for _, root := range inOrder(still) {
		if r.live[root] || !isWork(root) || native.IsGradient(root) || root.Deriv() != nil ||
			slices.ContainsFunc(native.Readers(root), func(reader *node) bool { return still[reader] && isWork(reader) }) {
			continue
		}
		fault := valueFault
		if hasValue(root) && root.IsScalar() { // it may be another cost
			fault = faultOf
		}
		below := slices.DeleteFunc(inOrder(ancestors(gorgonia.Nodes{root})), func(n *node) bool { return r.live[n] || native.IsConstant(n) })
		if i := slices.IndexFunc(below, func(n *node) bool { return fault(n) != "" }); i >= 0 {
			r.report.note(Warning, "", root, stillRun+". Of "+label(below[i])+": "+fault(below[i]))
		} else if slices.ContainsFunc(below, func(n *node) bool { return gone[n.ID()] }) {
			r.report.note(Missed, "", root, stillRun)
		}
	}
}
