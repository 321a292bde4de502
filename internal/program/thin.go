package program

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// joinThinProducts makes one call of the products of a large matrix with ones of low rank, where the back end takes it.
// Their time is that of reading the large one, which they then share. A constant factor on a result goes in too.
func joinThinProducts(p Program, fuser kernel.Fuser) Program {
	j := newProductJoiner(p)
	j.each(func(first product) {
		if t, ok := thinOf(first, fuser); ok {
			j.joinThin(j.thinNeighbours(t, fuser))
		}
	})
	return j.finished()
}

// thinProduct is a product as one of kernel.ThinProducts.
type thinProduct struct {
	kernel.ThinProduct
	of          product
	x, factor   *Value
	rows, width int
}

func thinOf(p product, fuser kernel.Fuser) (t thinProduct, ok bool) {
	switch {
	case !p.isUniform() || p.bias != nil || p.TransA && p.TransB:
		return t, false
	case !p.TransA:
		t = thinProduct{kernel.ThinProduct{Rank: p.N, Transposed: p.TransB}, p, p.a, p.b, p.M, p.K}
	case p.N <= p.M:
		t = thinProduct{kernel.ThinProduct{Rank: p.N, Across: true}, p, p.a, p.b, p.K, p.M}
	default:
		t = thinProduct{kernel.ThinProduct{Rank: p.M, Across: true, Transposed: true}, p, p.b, p.a, p.K, p.N}
	}
	return t, fuser.Takes(kernel.ThinProducts{Rows: t.rows, Width: t.width, X: kernel.Buffer{Type: t.x.Type}, Products: []kernel.ThinProduct{t.ThinProduct}})
}

// thinNeighbours gives first and the later products of its matrix, as long as little heavy work lies between one and the next.
func (j *productJoiner) thinNeighbours(first thinProduct, fuser kernel.Fuser) []thinProduct {
	const most, mostBetween = 8, 1
	group, between := []thinProduct{first}, 0
	for _, in := range j.Program[j.writer[first.of.c]+1 : j.lastRead(first.x)+1] {
		if in.Op == nil {
			continue
		}
		p, isProduct := in.asProduct()
		t, isThin := thinProduct{}, false
		if isProduct {
			t, isThin = thinOf(p, fuser)
		}
		_, isJoined := in.symbolicCall().(kernel.ThinProducts)
		flops, _ := in.Flops()
		switch {
		case isThin && t.x == first.x && t.rows == first.rows:
			group, between = append(group, t), 0
		case flops > 0 && !isThin && !isJoined:
			between++
		}
		if between > mostBetween || len(group) == most {
			break
		}
	}
	return group
}

// joinThin leaves out the last products of the group until none needs another's result.
func (j *productJoiner) joinThin(group []thinProduct) {
	for ; len(group) > 0; group = group[:len(group)-1] {
		if j.splice(j.thinReplacements(group)) {
			break
		}
	}
	for _, t := range group {
		delete(j.products, t.of.c)
	}
}

func (j *productJoiner) thinReplacements(group []thinProduct) map[int]Program {
	var d draft
	var replaced []Instruction
	call, replacements := kernel.ThinProducts{Rows: group[0].rows, Width: group[0].width, X: d.buffer(group[0].x)}, map[int]Program{}
	for _, t := range group {
		result := t.of.c
		replaced, replacements[j.writer[result]] = append(replaced, t.of.in), nil
		t.Scale = 1
		if scale, at, ok := j.scalingOf(result); ok {
			t.Scale, result, replacements[at] = scale, j.Program[at].Writes[0], nil
			replaced = append(replaced, j.Program[at])
		}
		t.Factor, t.Out = d.buffer(t.factor), d.buffer(result)
		call.Products = append(call.Products, t.ThinProduct)
	}
	replacements[j.writer[group[len(group)-1].of.c]] = Program{d.instruction(call, fmt.Sprintf(", %d thin", len(group)), replaced...)}
	return replacements
}

// scalingOf finds the instruction that multiplies v by a constant, if it does no more and nothing else needs v.
func (e editor) scalingOf(v *Value) (scale float64, at int, ok bool) {
	if v.Role != Temporary || len(e.readers[v]) != 1 {
		return 0, 0, false
	}
	at = e.readers[v][0]
	in := e.Program[at]
	m, isMap := in.Op.(Map)
	if !isMap || len(m.Results) != 1 {
		return 0, 0, false
	}
	t := m.Terms[m.Results[0]]
	if t.Kind != kernel.BinaryTerm || kernel.BinaryFunc(t.Func) != kernel.Mul {
		return 0, 0, false
	}
	factor := m.Terms[t.Args[1]]
	return factor.Value, at, factor.Kind == kernel.ConstantTerm && in.wholeInput(t.Args[0], in.Writes[0]) == v
}
