package machine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/program"
	"github.com/fusegrad/fusegrad/internal/value"
)

// compiled is a graph as a program, with what ties that to the graph's nodes.
type compiled struct {
	program   program.Program
	planned   []plannedOp
	slots     map[*Node]*slot
	order     []*slot // every slot, as created
	inputs    []*input
	constants []constant
	results   []*result
	dropped   gorgonia.Nodes // nodes without a value after a run
	scalars   int
	updated   map[*Node]bool // the inputs that an op writes to

	gradients   adapter.GradientCopies
	residents   map[*value.Resident]bool // the values that lie in the machine's own memory
	readTargets []*gorgonia.Value
}

type constant struct {
	slot  *slot
	value gorgonia.Value
}

type compiler struct {
	*compiled
	device  *Device
	members map[*Node]bool
	needed  map[*Node]bool
	kept    map[*Node]bool
	warned  map[string]bool
	saved   map[*Node]*program.Value
}

func compile(d *Device, g *gorgonia.ExprGraph, keep gorgonia.Nodes) (*compiled, error) {
	gradients, err := adapter.CopySharedGradients(g.AllNodes())
	if err != nil {
		return nil, err
	}
	gradients.Attach()
	defer gradients.Detach() // until they have values
	c := &compiler{
		compiled: &compiled{slots: map[*Node]*slot{}, gradients: gradients, residents: map[*value.Resident]bool{}, updated: map[*Node]bool{}},
		device:   d, members: map[*Node]bool{}, needed: map[*Node]bool{}, kept: map[*Node]bool{}, warned: map[string]bool{},
		saved: map[*Node]*program.Value{},
	}
	// The order of creation is one that works, and ends each value's life soon.
	nodes := slices.Concat(g.AllNodes(), gradients.Nodes())
	slices.SortFunc(nodes, func(a, b *Node) int { return cmp.Compare(a.ID(), b.ID()) })
	nodes = slices.Compact(nodes)
	for _, n := range nodes {
		if native.IsSet(n) {
			return nil, errors.New("gorgonia.Set is not supported on a device, or by this machine")
		}
		c.members[n] = true
	}
	if err := c.markKept(nodes, keep); err != nil {
		return nil, err
	}
	results := slices.DeleteFunc(slices.Clone(nodes), func(n *Node) bool { return !c.isResult(n) })
	for _, n := range nodes {
		if native.ReadTarget(n) != nil || c.kept[n] {
			c.need(n)
		}
	}
	for _, n := range results {
		c.need(n)
	}
	for _, n := range nodes {
		if c.needed[n] && native.ReadTarget(n) == nil {
			if err := c.emit(n); err != nil {
				return nil, err
			}
		}
	}
	c.listResults(nodes, results)
	return c.compiled, nil
}

func (c *compiler) markKept(nodes, keep gorgonia.Nodes) error {
	for i, n := range keep {
		if !c.members[n] || n.Type() == nil {
			return fmt.Errorf("node %d to keep on the device is not a value of this graph", i)
		}
		c.kept[n] = true
	}
	for _, n := range nodes {
		if o, ok := adapter.OpOf(n).(interface{ UpdatedOperand() int }); ok {
			cache := native.Children(n)[o.UpdatedOperand()]
			c.kept[cache], c.updated[cache] = true, true
		}
		if !n.IsVar() {
			continue
		}
		if c.device.mirrorOf(value.SpecOf(n), n.Value()) != nil {
			c.kept[n] = true
		}
		if c.kept[n] && c.members[n.Deriv()] && !n.Deriv().IsVar() {
			c.kept[n.Deriv()] = true
		}
	}
	return nil
}

// isResult reports whether the user can expect n to have a value after a run.
func (c *compiler) isResult(n *Node) bool {
	switch {
	case n.Type() == nil || n.IsVar() || native.IsConstant(n) || adapter.IsMarker(n):
		return false
	case c.kept[n] || native.IsInputGradient(n):
		return true
	case native.IsGradient(n):
		return false
	default:
		return n.IsScalar() || !slices.ContainsFunc(native.Readers(n), func(r *Node) bool {
			return c.members[r] && !adapter.IsMarker(r) && native.ReadTarget(r) == nil
		})
	}
}

func (c *compiler) need(n *Node) {
	if c.needed[n] {
		return
	}
	c.needed[n] = true
	for _, child := range adapter.Needs(n) {
		if !adapter.IsMarker(child) && !native.ReadsShapeOnly(n) {
			c.need(child)
		}
	}
}

func (c *compiler) listResults(nodes, results gorgonia.Nodes) {
	for _, n := range results {
		r := &result{node: n, slot: c.slots[n]}
		if c.kept[n] {
			r.resident = &value.Resident{Spec: r.slot.spec, Device: c.device.Device}
			c.residents[r.resident] = true
		}
		c.results = append(c.results, r)
	}
	for _, n := range nodes {
		if n.Type() != nil && !n.IsVar() && !native.IsConstant(n) && !c.isResult(n) {
			c.dropped = append(c.dropped, n)
		}
	}
	for _, in := range c.inputs {
		if grad := c.slots[in.node.Deriv()]; grad != nil && grad.Role == program.Input {
			grad.Role = program.Constant // so that it lasts until it is added to a dual value
		}
	}
}
