package program

import (
	"cmp"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// JoinProducts makes one product of those that share a factor, such as the projections to queries, keys and
// values or their weights' gradients, and one of a sum of products, such as their input's gradient.
//
// The other factors must then lie side by side. That is free where they are copied or cast anyway, and is
// otherwise done only if it moves far fewer bytes than it saves. The parts are left as copies of views,
// which FoldViews and UseStrides remove.
func JoinProducts(p Program) Program {
	j := newProductJoiner(p)
	// In this order each step finds the matrices that the last has laid out, and keeps their order.
	for _, step := range []func(product){j.joinForward, j.joinSum, j.joinWeightGradients} {
		j.each(step)
	}
	return j.finished()
}

// product is a plain product of whole values.
type product struct {
	kernel.MatMul
	a, b, bias, c *Value
	in            Instruction
}

func (in Instruction) asProduct() (product, bool) {
	var d draft
	c, ok := d.callOf(in).(kernel.MatMul)
	if !ok || c.Batch != 1 || c.Epilogue != nil || c.StrideA|c.StrideB|c.StrideC != 0 || len(in.Writes) != 1 {
		return product{}, false
	}
	p := product{c, d.whole(c.A), d.whole(c.B), d.whole(c.Bias), d.whole(c.C), in}
	whole := p.a != nil && p.b != nil && p.c != nil && c.Bias.Present() == (p.bias != nil)
	return p, whole && c.A.Len == c.M*c.K && c.B.Len == c.K*c.N && c.C.Len == c.M*c.N
}

// axis is one of the three sizes of a product.
type axis int

const (
	alongM axis = iota
	alongN
	alongK
)

func (p *product) size(along axis) *int { return [...]*int{&p.M, &p.N, &p.K}[along] }

// operand is a matrix of a product that has some axis, with the number of rows in which it is laid beside others along that.
type operand struct {
	value **Value
	rows  int
}

// operands lists them for an axis, the result last.
func (p *product) operands(along axis) []operand {
	rowsIf := func(isLastAxis bool, rows int) int {
		if isLastAxis {
			return rows
		}
		return 1
	}
	switch {
	case along == alongM:
		return []operand{{&p.a, rowsIf(p.TransA, p.K)}, {&p.c, 1}}
	case along == alongK:
		return []operand{{&p.a, rowsIf(!p.TransA, p.M)}, {&p.b, rowsIf(p.TransB, p.N)}}
	case p.bias != nil:
		return []operand{{&p.b, rowsIf(!p.TransB, p.K)}, {&p.bias, 1}, {&p.c, p.M}}
	default:
		return []operand{{&p.b, rowsIf(!p.TransB, p.K)}, {&p.c, p.M}}
	}
}

// matches reports whether two products differ only along an axis, and would be aligned if laid along it.
func (p product) matches(other product, along axis) bool {
	for _, o := range other.operands(along) {
		if (*o.value).Bytes()/o.rows%vectorBytes != 0 {
			return false
		}
	}
	*other.size(along) = *p.size(along)
	return p.M == other.M && p.N == other.N && p.K == other.K && p.TransA == other.TransA && p.TransB == other.TransB &&
		p.A.Type == other.A.Type && p.B.Type == other.B.Type && p.C.Type == other.C.Type && p.Bias.Type == other.Bias.Type && (p.bias == nil || along == alongN)
}

// place is where a value lies beside others.
type place struct {
	joined      *Value
	rows, index int
	parts       []*Value
}

type productJoiner struct {
	editor
	products map[*Value]product // those that are not joined, by their results
	tried    map[*Value]bool    // the results of those that this step has tried to join
	places   map[*Value]place
	outputs  []*Value // of all the products, in order
}

func newProductJoiner(p Program) *productJoiner {
	j := &productJoiner{editor: withRoom(p), products: map[*Value]product{}, places: map[*Value]place{}}
	for _, in := range p {
		if pr, ok := in.asProduct(); ok {
			j.products[pr.c] = pr
			j.outputs = append(j.outputs, pr.c)
		}
	}
	return j
}

// each takes a step on every product that is not joined, nor tried in this step.
func (j *productJoiner) each(step func(product)) {
	j.tried = map[*Value]bool{}
	for _, c := range j.outputs {
		if pr, ok := j.products[c]; ok && !j.tried[c] {
			step(pr)
		}
	}
}

func (j *productJoiner) joinForward(p product) {
	if !p.TransA {
		j.joinSharing(p, p.a, alongN)
	}
}

// joinWeightGradients takes xᵀ·dy, and dyᵀ·x for weights that are stored transposed.
func (j *productJoiner) joinWeightGradients(p product) {
	if p.TransA && !j.joinSharing(p, p.b, alongM) {
		j.joinSharing(p, p.a, alongN)
	}
}

func (j *productJoiner) joinSharing(p product, shared *Value, along axis) bool {
	var group []product
	for _, at := range j.readers[shared] {
		for _, c := range j.Program[at].Writes {
			other, ok := j.products[c]
			if ok && p.matches(other, along) && (along == alongN && other.a == shared || along == alongM && other.b == shared) {
				group = append(group, other)
			}
		}
	}
	group = j.neighbours(p, group)
	if len(group) < 2 {
		return false
	}
	r := j.newRewrite(group, along)
	return r.commit((len(group) - 1) * shared.Bytes())
}

// joinSum joins the products in the tree of additions that p is a leaf of.
func (j *productJoiner) joinSum(p product) {
	tree := j.treeOf(p, func(other product) bool { return p.matches(other, alongK) })
	group := j.neighbours(p, tree.products)
	if len(group) < 2 {
		return
	}
	r := j.newRewrite(group, alongK)
	j.replaceAddends(tree, group, r.result, r.replacements)
	const passesOfAnAddition = 3
	r.commit((len(group) - 1) * passesOfAnAddition * tree.root.Bytes())
}

// sumTree is a tree of additions, with some of the products among its leaves.
type sumTree struct {
	root      *Value
	additions []int
	products  []product
}

// treeOf is the tree that p is a leaf of, if any, with the products that match.
func (j *productJoiner) treeOf(p product, matches func(product) bool) (t sumTree) {
	t.root = p.c
	for j.isAddend(t.root) {
		t.root = j.Program[j.readers[t.root][0]].Writes[0]
	}
	if t.root == p.c || p.TransA {
		return sumTree{}
	}
	var leaves []*Value
	leaves, t.additions = j.termsOf(t.root)
	for _, leaf := range leaves {
		if other, ok := j.products[leaf]; ok && j.isAddend(leaf) && matches(other) {
			t.products = append(t.products, other)
		}
	}
	return t
}

// replaceAddends adds the replacements by which each product of a group leaves the tree, and with it its addition.
// The last one's place is that of their sum.
func (j *productJoiner) replaceAddends(t sumTree, group []product, sum *Value, replacements map[int]Program) {
	standsFor := map[*Value]*Value{group[len(group)-1].c: sum}
	for _, member := range group[:len(group)-1] {
		standsFor[member.c] = nil
	}
	for _, at := range t.additions {
		in := j.Program[at].renamed(func(v *Value) *Value {
			if other, replaced := standsFor[v]; replaced {
				return other
			}
			return v
		})
		switch kept := cmp.Or(in.Reads...); {
		case !slices.Contains(in.Reads, nil):
			replacements[at] = Program{in}
		case in.Writes[0] == t.root:
			replacements[at] = Program{viewOf(kept, View{}, t.root)}
			replacements[at][0].Nodes = in.Nodes
		default:
			replacements[at], standsFor[in.Writes[0]] = nil, kept
		}
	}
}

func (in Instruction) isAddition() bool {
	m, ok := in.Op.(Map)
	return ok && m.IsSum() && len(distinct(in.Reads)) == 2 && len(in.Reads) == 2 && m.Views[0].plain() && m.Views[1].plain() &&
		!slices.ContainsFunc(in.Reads, func(v *Value) bool { return v.Type != in.Writes[0].Type || v.Len() != in.Writes[0].Len() })
}

// isAddend reports whether nothing needs v but one addition.
func (j *productJoiner) isAddend(v *Value) bool {
	return v.Role == Temporary && len(j.readers[v]) == 1 && j.Program[j.readers[v][0]].isAddition()
}

// termsOf gives the leaves of the tree of additions that ends in sum, and the additions' positions, each after its operands'.
func (j *productJoiner) termsOf(sum *Value) (leaves []*Value, additions []int) {
	var visit func(at int)
	visit = func(at int) {
		for _, v := range j.Program[at].Reads {
			if writer, written := j.writer[v]; written && j.isAddend(v) && j.Program[writer].isAddition() {
				visit(writer)
			} else {
				leaves = append(leaves, v)
			}
		}
		additions = append(additions, at)
	}
	visit(j.writer[sum])
	return leaves, additions
}

// neighbours keeps p and the candidates that no other heavy work separates from it. Joining
// products that lie farther apart would keep their operands in memory all the while.
func (j *productJoiner) neighbours(p product, candidates []product) []product {
	j.sortByPosition(candidates)
	first := slices.IndexFunc(candidates, func(other product) bool { return other.c == p.c })
	if first < 0 {
		return nil
	}
	factors := map[*Value]bool{}
	for _, other := range candidates {
		for _, v := range []*Value{other.a, other.b} {
			factors[v], factors[j.places[v].joined] = true, true
		}
	}
	isOtherWork := func(in Instruction) bool {
		if in.Op == nil {
			return false
		}
		flops, _ := in.Flops()
		return flops > 0 && !slices.ContainsFunc(in.Reads, func(v *Value) bool { return factors[v] })
	}
	nearNext := func(i int) bool {
		return !slices.ContainsFunc(j.Program[j.writer[candidates[i].c]:j.writer[candidates[i+1].c]], isOtherWork)
	}
	const most = 8 // a loop over one weight has as many as it has steps
	last := first
	for first > 0 && last-first+1 < most && nearNext(first-1) {
		first--
	}
	for last+1 < len(candidates) && last-first+1 < most && nearNext(last) {
		last++
	}
	return candidates[first : last+1]
}

func (j *productJoiner) sortByPosition(products []product) {
	slices.SortFunc(products, func(x, y product) int { return cmp.Compare(j.writer[x.c], j.writer[y.c]) })
}
