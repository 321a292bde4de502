package program

import (
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// join returns the one Map that computes writes as the given Maps do, one after another. They are
// equally long, and read one another's outputs plainly. Equal terms are computed once.
func join(writes []*Value, maps ...Instruction) Instruction {
	j := joiner{definitions: map[*Value]definition{}, known: map[termKey]int{}, translated: map[definition]int{}, maps: maps}
	var nodes []string
	for i, in := range maps {
		for k, v := range in.Writes {
			j.definitions[v] = definition{i, in.Op.(Map).Results[k]}
		}
		nodes = append(nodes, in.Nodes...)
	}
	for _, v := range writes {
		j.Results = append(j.Results, j.translate(j.definitions[v]))
	}
	return Instruction{Op: j.Map, Reads: j.reads, Writes: writes, Nodes: nodes}
}

// definition is a term of one of the Maps that are joined.
type definition struct{ of, term int }

// termKey tells −0 from 0, and finds NaN equal to itself.
type termKey struct {
	kernel.Term
	bits uint64
}

type joiner struct {
	Map
	reads       []*Value
	maps        []Instruction
	definitions map[*Value]definition
	translated  map[definition]int
	known       map[termKey]int
}

// translate returns the joined formula's term for d, adding what that needs.
func (j *joiner) translate(d definition) int {
	if index, ok := j.translated[d]; ok {
		return index
	}
	in := j.maps[d.of]
	m := in.Op.(Map)
	term := m.Terms[d.term]
	if term.Kind == kernel.InputTerm {
		j.translated[d] = j.operand(in.Reads[term.Func], m.Views[term.Func])
		return j.translated[d]
	}
	for i := range term.Arity() {
		term.Args[i] = j.translate(definition{d.of, term.Args[i]})
	}
	j.translated[d] = j.add(term)
	return j.translated[d]
}

func (j *joiner) operand(v *Value, view View) int {
	if d, computed := j.definitions[v]; computed {
		term := j.translate(d)
		if !v.Type.IsHalf() {
			return term
		}
		// As storing it would, so that joining changes no result.
		return j.add(kernel.Term{Kind: kernel.RoundTerm, Func: int(v.Type), Args: [3]int{term}})
	}
	input := 0
	for input < len(j.reads) && (j.reads[input] != v || !j.Views[input].equal(view)) {
		input++
	}
	if input == len(j.reads) {
		j.reads, j.Views = append(j.reads, v), append(j.Views, view)
	}
	return j.add(kernel.Term{Kind: kernel.InputTerm, Func: input})
}

func (j *joiner) add(term kernel.Term) int {
	key := termKey{term, math.Float64bits(term.Value)}
	key.Value = 0
	index, ok := j.known[key]
	if !ok {
		index = len(j.Terms)
		j.Terms = append(j.Terms, term)
		j.known[key] = index
	}
	return index
}

// joinable reports whether two instructions are Maps that join can take, in this order.
func joinable(first, second Instruction) bool {
	t := first.computeType()
	if t == 0 || t != second.computeType() || first.Writes[0].Len() != second.Writes[0].Len() {
		return false
	}
	for i, v := range second.Reads {
		if slices.Contains(first.Writes, v) && !second.Op.(Map).Views[i].plain() {
			return false
		}
	}
	return true
}

// fits reports whether a back end can take a joined Map.
func fits(in Instruction) bool {
	return len(in.Reads)+len(in.Writes) <= kernel.MaxMapOperands && len(in.Op.(Map).Terms) <= kernel.MaxMapTerms
}
