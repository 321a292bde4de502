package fuse

import (
	"fmt"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/native"
)

// Outcome is what became of a node.
type Outcome string

// The outcomes.
const (
	Fused   Outcome = "fused"
	Missed  Outcome = "not fused"
	Warning Outcome = "warning"
)

// Entry is one line of a report.
type Entry struct {
	Outcome Outcome
	Rule    Rule           // if one is concerned
	Node    *gorgonia.Node // of the graph as it was: the last of its pattern
	Reason  string
}

// Report tells what a rewrite did. Print it.
type Report []Entry

func (r *Report) note(o Outcome, rule Rule, n *node, reason string) {
	*r = append(*r, Entry{o, rule, n, reason})
}

// Count is how often a rule was applied.
func (r Report) Count(rule Rule) (n int) {
	for _, e := range r {
		if e.Outcome == Fused && e.Rule == rule {
			n++
		}
	}
	return n
}

func label(n *node) string { return fmt.Sprint(n.Name(), " ", []int(n.Shape())) }

// String gives one line to the entries that differ only in their nodes, and names the first.
func (r Report) String() string {
	var lines []string
	for _, outcome := range []Outcome{Fused, Missed, Warning} {
		var firsts []Entry
		counts := map[Entry]int{}
		for _, e := range r {
			key := Entry{Rule: e.Rule, Reason: e.Reason}
			if e.Outcome != outcome {
				continue
			}
			if counts[key]++; counts[key] == 1 {
				firsts = append(firsts, e)
			}
		}
		for _, e := range firsts {
			line := fmt.Sprintf("%s: %s", outcome, strings.TrimPrefix(string(e.Rule)+" at "+label(e.Node), " at "))
			if more := counts[Entry{Rule: e.Rule, Reason: e.Reason}] - 1; more > 0 {
				line += fmt.Sprintf(" and %d more", more)
			}
			lines = append(lines, strings.TrimSuffix(line+": "+e.Reason, ": "))
		}
	}
	if lines == nil {
		return "nothing to fuse"
	}
	return strings.Join(lines, "\n")
}

// faultOf tells what is wrong with a native op, if anything.
func faultOf(n *node) string {
	alongThirdOfFour := func(axes ...int) bool { return operand(n, 0).Dims() == 4 && slices.Contains(axes, 2) && len(axes) < 4 }
	switch kind := native.Kind(n); {
	case isAlias(n):
		return "it shares its input's memory, which later ops overwrite"
	case isUnary(n, "invSqrt"), kind == "dropoutOp":
		return "its gradient is wrong"
	case kind == "softmaxOp":
		return "it gives NaN when rows differ by about 100"
	case (kind == "sumOp" || kind == "maxOp") && alongThirdOfFour(native.Ints(n, "along")...), kind == "repeatOp" && alongThirdOfFour(native.Int(n, "along")):
		return "it, or its gradient, is wrong along axis 2 of four; transpose that axis last"
	case kind == "maxOp":
		return "each tied maximum gets the whole gradient"
	case kind == "byIndicesOp" && native.Int(n, "axis") != 0:
		return "it is right only along axis 0"
	default:
		return ""
	}
}

func (r *rewriter) warn(live map[*node]bool, dead gorgonia.Nodes) {
	for _, n := range inOrder(live) {
		if fault := faultOf(n); fault != "" {
			r.report.note(Warning, "", n, "this native op is left, and "+fault)
		}
	}
	still := needed(r.graph)
	for _, n := range dead {
		outsider := slices.IndexFunc(native.Readers(n), func(reader *node) bool { _, old := r.uses[reader]; return still[reader] && !old })
		switch {
		case still[n] && outsider >= 0 && !native.IsConstant(n):
			r.report.note(Warning, "", native.Readers(n)[outsider], "it was not rewritten, so the native nodes that it reads still run; give Rewrite its result too")
		case isAlias(n) && still[n]:
			r.report.note(Warning, Reshape, n, "a node that was not rewritten needs this native one, which can corrupt its input")
		case isAlias(n) && live[operand(n, 0)]:
			r.report.note(Warning, Reshape, n, "the replaced node can still corrupt its input, unless the machine comes from fuse.NewTapeMachine or fuse.Prune")
		}
	}
}
