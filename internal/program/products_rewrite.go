package program

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// rewrite is the joining of some products, before it is known to pay.
type rewrite struct {
	*productJoiner
	group        []product
	result       *Value
	replacements map[int]Program // of the instructions at some positions
	newPlaces    map[*Value]place
	cost         int // the bytes that new copies move
}

func (j *productJoiner) newRewrite(group []product, along axis) *rewrite {
	r := &rewrite{productJoiner: j, group: group, replacements: map[int]Program{}, newPlaces: map[*Value]place{}}
	position := j.writer[group[len(group)-1].c]
	group = slices.Clone(group)
	slices.SortStableFunc(group, func(x, y product) int {
		return cmp.Or(cmp.Compare(j.places[x.b].index, j.places[y.b].index), cmp.Compare(j.places[x.a].index, j.places[y.a].index))
	})
	joined := group[0]
	*joined.size(along) = 0
	var replaced []Instruction
	for _, member := range group {
		*joined.size(along) += *member.size(along)
		replaced = append(replaced, member.in)
		r.replacements[j.writer[member.c]] = nil
	}
	r.result = &Value{Type: joined.c.Type, Shape: []int{joined.M, joined.N}}
	var copies Program
	for i, o := range joined.operands(along) {
		var parts []*Value
		for _, member := range group {
			parts = append(parts, *member.operands(along)[i].value)
		}
		if o.value == &joined.c {
			copies = r.split(r.result, o.rows, parts)
		} else {
			*o.value = r.concat(parts, o.rows, position)
		}
	}
	var d draft
	joined.A, joined.B, joined.Bias, joined.C = d.buffer(joined.a), d.buffer(joined.b), d.buffer(joined.bias), d.buffer(r.result)
	r.replacements[position] = slices.Concat(r.replacements[position], Program{d.instruction(joined.MatMul, andMore(replaced), replaced...)}, copies)
	return r
}

func andMore(joined []Instruction) string { return fmt.Sprintf(" and %d more", len(joined)-1) }

func sideBySide(parts []*Value, rows int) Concat {
	c := Concat{Rows: rows, Views: make([]View, len(parts))}
	for _, v := range parts {
		c.Widths = append(c.Widths, v.Len()/rows)
	}
	return c
}

// split returns the copies of a joined result to its parts.
func (r *rewrite) split(joined *Value, rows int, parts []*Value) (copies Program) {
	layout := sideBySide(parts, rows)
	for i, v := range parts {
		copies = append(copies, viewOf(joined, layout.part(i), v))
		if !r.isReadThroughViews(v, joined, layout.part(i), nil) {
			r.cost += 2 * v.Bytes()
		}
	}
	return copies
}

// isReadThroughViews reports whether later passes could do without v, if it were a copy of a view. Some readers are known to go.
func (r *rewrite) isReadThroughViews(v, src *Value, view View, gone []int) bool {
	return v.Role == Temporary && !slices.ContainsFunc(r.readers[v], func(at int) bool {
		in := r.Program[at]
		_, takesStrides := in.redirected(v, src, view)
		return !takesStrides && in.computeType() == 0 && !slices.Contains(gone, at)
	})
}

// concat returns the parts side by side, by the given position. Where a part is itself a copy, the joined
// value is made from that copy's source, and the part becomes a view of it.
func (r *rewrite) concat(parts []*Value, rows, position int) *Value {
	if known := r.places[parts[0]]; known.rows == rows && slices.Equal(known.parts, parts) {
		return known.joined
	}
	c := sideBySide(parts, rows)
	joined := &Value{Type: parts[0].Type, Shape: []int{rows, total(c.Widths)}}
	in := Instruction{Reads: slices.Clone(parts), Writes: []*Value{joined}}
	sums := r.columnSums(parts, rows)
	var copies Program
	lastCopy := -1
	formulas := r.formulasOf(parts, joined, c, sums)
	for i, v := range parts {
		r.newPlaces[v] = place{joined, rows, i, parts}
		at, written := r.writer[v]
		_, taken := r.replacements[at]
		switch {
		case formulas != nil:
			in.Reads[i] = formulas[0].Writes[i]
		case written && !taken && c.take(i, r.Program[at]) && r.isReadThroughViews(v, joined, c.part(i), sums):
			in.Reads[i], in.Nodes = r.Program[at].Reads[0], append(in.Nodes, r.Program[at].Nodes...)
		default:
			c.Views[i] = View{}
			r.cost += 2 * v.Bytes()
			continue
		}
		copies = append(copies, viewOf(joined, c.part(i), v))
		r.replacements[at], lastCopy = nil, max(lastCopy, at)
	}
	if lastCopy >= 0 {
		position = lastCopy
	}
	in.Op = c
	r.replacements[position] = slices.Concat(r.replacements[position], formulas, Program{in}, copies, r.joinColumnSums(sums, joined, c))
	return joined
}

// formulasOf returns one Map that computes new values equal to the parts, if Maps compute those. WriteSideBySide then makes their Concat free.
func (r *rewrite) formulasOf(parts []*Value, joined *Value, c Concat, sums []int) Program {
	var positions []int
	for i, v := range parts {
		at, written := r.writer[v]
		_, taken := r.replacements[at]
		if !written || taken || !c.isWorthWritingInto() || !r.isReadThroughViews(v, joined, c.part(i), sums) {
			return nil
		}
		positions = append(positions, at)
	}
	slices.Sort(positions)
	var formulas Program
	outputs := 0
	for _, at := range slices.Compact(positions) {
		in := r.Program[at]
		if in.computeType() == 0 || in.Op.(Map).isIdentity() || slices.ContainsFunc(formulas, func(earlier Instruction) bool { return !joinable(earlier, in) }) {
			return nil
		}
		formulas, outputs = append(formulas, in), outputs+len(in.Writes)
	}
	if outputs != len(parts) || len(distinct(parts)) != len(parts) {
		return nil
	}
	all := join(slices.Clone(parts), formulas...)
	if !fits(all) {
		return nil
	}
	for i, v := range parts {
		all.Writes[i] = &Value{Type: v.Type, Shape: v.Shape}
	}
	return Program{all}
}

// take makes read i do the work of in, if that is a copy or a cast which c can make.
func (c Concat) take(i int, in Instruction) bool {
	m, ok := in.Op.(Map)
	if !ok || !m.isIdentity() {
		return false
	}
	c.Views[i] = m.Views[0]
	_, divides := c.move(i)
	return divides && (in.Reads[0].Type == in.Writes[0].Type || c.Rows == 1 && m.Views[0].Packed())
}

// columnSums finds for each part an instruction that adds up its rows, as a bias's gradient does. It is nil unless all have one.
func (r *rewrite) columnSums(parts []*Value, rows int) (positions []int) {
	for _, v := range parts {
		i := slices.IndexFunc(r.readers[v], func(at int) bool {
			var d draft
			c, ok := d.callOf(r.Program[at]).(kernel.Reduce)
			_, taken := r.replacements[at]
			return ok && !taken && !slices.Contains(positions, at) && !c.Max && c.Lines == kernel.Lines{Outer: 1, Length: rows, Inner: v.Len() / rows} &&
				len(r.Program[at].Writes) == 1 && d.whole(c.Y) != nil && c.Y.Type == v.Type
		})
		if i < 0 {
			return nil
		}
		positions = append(positions, r.readers[v][i])
	}
	return positions
}

func (r *rewrite) joinColumnSums(positions []int, joined *Value, c Concat) (p Program) {
	if positions == nil {
		return nil
	}
	sums := &Value{Type: joined.Type, Shape: joined.Shape[1:]}
	var replaced []Instruction
	for i, at := range positions {
		replaced = append(replaced, r.Program[at])
		p = append(p, viewOf(sums, View{Offset: c.part(i).Offset}, r.Program[at].Writes[0]))
		r.replacements[at] = nil
	}
	var d draft
	call := kernel.Reduce{Lines: kernel.Along(joined.Shape, 0), X: d.buffer(joined), Y: d.buffer(sums)}
	return slices.Insert(p, 0, d.instruction(call, andMore(replaced), replaced...))
}

// commit makes the change, unless it costs more than half of the bytes that it saves, or one product needs another's result.
func (r *rewrite) commit(saved int) bool {
	for _, member := range r.group {
		r.tried[member.c] = true
	}
	if 2*r.cost > saved {
		return false
	}
	if !r.splice(r.replacements) {
		return false
	}
	maps.Copy(r.places, r.newPlaces)
	for _, member := range r.group {
		delete(r.products, member.c)
	}
	return true
}
