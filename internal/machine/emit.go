package machine

import (
	"cmp"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/program"
	"github.com/fusegrad/fusegrad/internal/value"
)

// kernelOp is the work of a node, or of several that share it, as one kernel call.
type kernelOp struct{ step adapter.Step }

func (k kernelOp) Name() string   { return k.step.Name }
func (k kernelOp) String() string { return cmp.Or(k.step.Label, k.step.Name) }

func (k kernelOp) Call(reads, writes []kernel.Buffer) kernel.Call { return k.step.Call(reads, writes) }

func temporary(spec value.Spec) *program.Value {
	return &program.Value{Type: spec.Type(), Shape: spec.Shape}
}

// define gives n its slot.
func (c *compiler) define(n *Node) (*slot, error) {
	spec := value.SpecOf(n)
	if spec.Type() == 0 || spec.Len() <= 0 || len(spec.Shape) == 0 && !n.IsScalar() {
		return nil, fmt.Errorf("%s is %v %v, which a device cannot hold", n.Name(), spec.Dtype, []int(spec.Shape))
	}
	s := &slot{Value: temporary(spec), spec: spec, scalar: -1}
	s.Name = displayName(n)
	if c.isResult(n) {
		s.Role = program.Result
	}
	if s.Role == program.Result && n.IsScalar() {
		s.scalar, s.External = c.scalars, true
		c.scalars++
	}
	c.slots[n] = s
	c.order = append(c.order, s)
	return s, nil
}

// displayName is the name that the user gave n, or ∂ and that of the node whose gradient n is, or else n's number in the graph.
func displayName(n *Node) string {
	if name := native.GivenName(n); name != "" {
		return name
	}
	for _, of := range n.DerivOf() {
		if name := native.GivenName(of); name != "" {
			return "∂" + name
		}
	}
	return fmt.Sprintf("#%d", n.ID())
}

// emit appends the instructions that compute n, and any Read of it.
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
	in := program.Instruction{Op: kernelOp{work}}
	if work.Call == nil {
		if native.FailsOnHalf(n) {
			return native.NeedsCast(n)
		}
		in.Op = c.onHost(n)
	}
	for _, read := range work.Reads {
		if err := c.emit(read); err != nil {
			return err
		}
		in.Reads = append(in.Reads, c.slots[read].Value)
	}
	if work.SavedBy != nil {
		in.Reads = append(in.Reads, c.saved[work.SavedBy])
	}
	if work.Saves.Shape != nil {
		c.saved[n] = temporary(work.Saves)
		in.Writes = append(in.Writes, c.saved[n])
	}
	for _, length := range scratch {
		in.Writes = append(in.Writes, temporary(value.Spec{Dtype: n.Dtype(), Shape: []int{length}}))
	}
	for _, write := range work.Writes {
		out, err := c.define(write)
		if err != nil {
			return err
		}
		in.Writes, in.Nodes = append(in.Writes, out.Value), append(in.Nodes, out.Name)
	}
	if over := c.slots[work.Over]; over != nil {
		in.Over = over.Value
	}
	if work.Problem != nil {
		c.planned = append(c.planned, plannedOp{problem: work.Problem})
	}
	c.program = append(c.program, program.Inspect(in))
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
		s.Role, s.External = program.Input, c.kept[n] || c.device.isHost()
		c.inputs = append(c.inputs, &input{node: n, slot: s, kept: c.kept[n]})
	} else {
		v := n.Value()
		if native.ReadsShapeOnly(n) {
			v, err = sizeOf(n)
		}
		s.Role = program.Constant
		c.constants = append(c.constants, constant{s, v})
	}
	c.emitReads(n)
	return err
}

// emitReads copies n to the host right away for each Read, so that its memory is free sooner.
func (c *compiler) emitReads(n *Node) {
	for _, r := range native.Readers(n) {
		into, s := native.ReadTarget(r), c.slots[n]
		if into == nil || !c.members[r] {
			continue
		}
		c.readTargets = append(c.readTargets, into)
		c.program = append(c.program, program.Instruction{
			Op: readOp{c.device, s.spec, into}, Reads: []*program.Value{s.Value}, Nodes: []string{s.Name}, Ordered: true,
		})
	}
}
