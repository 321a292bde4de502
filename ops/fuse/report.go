package fuse

import (
	"fmt"
	"strings"

	"gorgonia.org/gorgonia"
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
			counts[key]++
			if counts[key] == 1 {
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
