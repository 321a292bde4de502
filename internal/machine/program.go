package machine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// program is a graph as a list of steps over slots.
type program struct {
	steps     []*step
	slots     map[*Node]*slot
	order     []*slot // every slot, as created
	inputs    []*input
	constants []constant
	results   []*result
	dropped   gorgonia.Nodes // nodes without a value after a run
	scalars   int

	gradients   adapter.GradientCopies
	residents   map[*value.Resident]bool // the values that lie in the machine's own memory
	readTargets []*gorgonia.Value
}

type step struct {
	name          string
	reads, writes []*slot
	over          *slot // the read whose memory the last write may take
	run           func(reads, writes []kernel.Buffer) error
}

type constant struct {
	slot  *slot
	value gorgonia.Value
}

type compiler struct {
	*program
	device  *Device
	members map[*Node]bool
	needed  map[*Node]bool
	kept    map[*Node]bool
	warned  map[string]bool
	saved   map[*Node]*slot
}

func compile(d *Device, g *gorgonia.ExprGraph, keep gorgonia.Nodes) (*program, error) {
	gradients, err := adapter.CopySharedGradients(g.AllNodes())
	if err != nil {
		return nil, err
	}
	gradients.Attach()
	defer gradients.Detach() // until they have values
	c := &compiler{
		program: &program{slots: map[*Node]*slot{}, gradients: gradients, residents: map[*value.Resident]bool{}}, device: d,
		members: map[*Node]bool{}, needed: map[*Node]bool{}, kept: map[*Node]bool{}, warned: map[string]bool{},
		saved: map[*Node]*slot{},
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
	return c.program, nil
}

func (c *compiler) markKept(nodes, keep gorgonia.Nodes) error {
	for i, n := range keep {
		if !c.members[n] || n.Type() == nil {
			return fmt.Errorf("node %d to keep on the device is not a value of this graph", i)
		}
		c.kept[n] = true
	}
	for _, n := range nodes {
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
	case c.kept[n] || slices.ContainsFunc(n.DerivOf(), (*Node).IsVar):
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
		r.slot.outlives = true
		c.results = append(c.results, r)
	}
	for _, n := range nodes {
		if n.Type() != nil && !n.IsVar() && !native.IsConstant(n) && !c.isResult(n) {
			c.dropped = append(c.dropped, n)
		}
	}
	for _, in := range c.inputs {
		if grad := c.slots[in.node.Deriv()]; grad != nil {
			grad.outlives = true
		}
	}
}

func (c *compiler) newSlot(spec value.Spec) *slot {
	s := &slot{spec: spec, scalar: -1}
	c.order = append(c.order, s)
	return s
}

func (c *compiler) define(n *Node) (*slot, error) {
	spec := value.SpecOf(n)
	if spec.Type() == 0 || spec.Len() <= 0 || len(spec.Shape) == 0 && !n.IsScalar() {
		return nil, fmt.Errorf("%s is %v %v, which a device cannot hold", n.Name(), spec.Dtype, []int(spec.Shape))
	}
	s := c.newSlot(spec)
	if n.IsScalar() && !n.IsVar() {
		s.scalar = c.scalars
		c.scalars++
	}
	c.slots[n] = s
	return s, nil
}

// emit appends the steps that compute n, and any Read of it.
func (c *compiler) emit(n *Node) error {
	if c.slots[n] != nil {
		return nil
	}
	if _, err := kernel.SizeOf(value.SpecOf(n).Type(), n.Shape()...); err != nil {
		return fmt.Errorf("%s: %w", n.Name(), err)
	}
	if n.Op() == nil || native.IsConstant(n) || native.ReadsShapeOnly(n) {
		return c.emitLeaf(n)
	}
	work, scratch := c.lower(n)
	s := &step{name: work.Name, run: func(reads, writes []kernel.Buffer) error {
		return c.device.Run(work.Name, work.Call(reads, writes))
	}}
	if work.Call == nil {
		if native.FailsOnHalf(n) {
			return native.NeedsCast(n)
		}
		s.run = c.onHost(n)
	} else if c.device.isHost() && native.Kind(n) != "" {
		s.run = c.orNatively(n, s.run)
	}
	for _, read := range work.Reads {
		if err := c.emit(read); err != nil {
			return err
		}
		s.reads = append(s.reads, c.slots[read])
	}
	if work.Recalls != nil {
		s.reads = append(s.reads, c.saved[work.Recalls])
	}
	if work.Saves.Shape != nil {
		c.saved[n] = c.newSlot(work.Saves)
		s.writes = append(s.writes, c.saved[n])
	}
	for _, length := range scratch {
		s.writes = append(s.writes, c.newSlot(value.Spec{Dtype: n.Dtype(), Shape: []int{length}}))
	}
	for _, write := range work.Writes {
		out, err := c.define(write)
		if err != nil {
			return err
		}
		s.writes = append(s.writes, out)
	}
	s.over = c.slots[work.Over]
	c.steps = append(c.steps, s)
	for _, write := range work.Writes {
		c.emitReads(write)
	}
	return nil
}

func (c *compiler) emitLeaf(n *Node) error {
	s, err := c.define(n)
	if err != nil {
		return err
	}
	if n.IsVar() {
		s.external = c.kept[n] || c.device.isHost()
		c.inputs = append(c.inputs, &input{node: n, slot: s, kept: c.kept[n]})
	} else {
		v := n.Value()
		if native.ReadsShapeOnly(n) {
			if v, err = sizeOf(n); err != nil {
				return err
			}
		}
		s.constant = true
		c.constants = append(c.constants, constant{s, v})
	}
	c.emitReads(n)
	return nil
}

// emitReads copies n to the host right away for each Read, so that its memory is free sooner.
func (c *compiler) emitReads(n *Node) {
	for _, r := range native.Readers(n) {
		into, s := native.ReadTarget(r), c.slots[n]
		if into == nil || !c.members[r] {
			continue
		}
		c.readTargets = append(c.readTargets, into)
		c.steps = append(c.steps, &step{name: "Read", reads: []*slot{s}, run: func(reads, _ []kernel.Buffer) error {
			if *into != nil && s.spec.IsPacked(*into) {
				return s.spec.Update(*into, func(host kernel.Buffer) error { return c.device.Download(host, reads[0]) })
			}
			v, err := c.device.download(s.spec, reads[0])
			*into = v
			return err
		}})
	}
}
