package machine

import (
	"errors"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/program"
)

// Decoder runs a step of generation. The bits of a row's results do not depend on the other rows, and a run costs
// the host little: inputs that have a value must not change, and its owner moves the others, and the results, itself.
type Decoder struct {
	m       *Machine
	hoisted int // steps at the start, which have yet to run their one time
}

// NewDecoder compiles g for d. What it stores in a cache of keys and values is never copied back.
func NewDecoder(d *Device, g *gorgonia.ExprGraph, result *Node) (*Decoder, error) {
	// Whether products are joined depends on their rows.
	decoder, config := new(Decoder), Config{Keep: append(g.Inputs(), result), Skip: []string{"fused calls", "products"}}
	if !d.isHost() {
		config.Skip = append(config.Skip, "strides", "side by side", "epilogues")
	}
	config.rewrite = func(c *compiled) {
		decoder.hoisted = c.hoistFixedMaps()
		if !d.isHost() {
			c.program = program.Project(c.program)
		}
	}
	var err error
	decoder.m, err = New(d, g, config)
	return decoder, err
}

// hoistFixedMaps moves the maps of weights alone, such as the cast of a gain, to the start of the program, and counts them.
func (c *compiled) hoistFixedMaps() int {
	fixed := map[*program.Value]bool{}
	for _, in := range c.inputs {
		fixed[in.slot.Value] = in.node.Value() != nil
	}
	var first, rest program.Program
	for _, in := range c.program {
		_, isMap := in.Op.(program.Map)
		if !isMap || slices.ContainsFunc(in.Reads, func(v *program.Value) bool { return !fixed[v] }) {
			rest = append(rest, in)
			continue
		}
		for _, v := range in.Writes {
			fixed[v], v.Role = true, program.Constant
		}
		first = append(first, in)
	}
	c.program = slices.Concat(first, rest)
	return len(first)
}

// Bind gives an input that has no value its memory on the device. It must come before the first Start.
func (d *Decoder) Bind(input *Node, b kernel.Buffer) { d.m.slots[input].buffer = b }

// BufferOf is where the result lies on the device.
func (d *Decoder) BufferOf(result *Node) kernel.Buffer { return d.m.slots[result].buffer }

// Start is called inside Use, and does not wait for the device.
func (d *Decoder) Start() error {
	m := d.m
	if m.closed {
		return errors.New("the machine is closed")
	}
	if m.stretches == nil {
		if err := m.prepare(); err != nil {
			return err
		}
		if err := runEach(m.steps[:d.hoisted]); err != nil {
			return err
		}
		m.steps, d.hoisted = m.steps[d.hoisted:], 0
	}
	return m.runUndeferred()
}

// String gives the program, an instruction to a line.
func (d *Decoder) String() string { return d.m.String() }

// Close frees the machine's memory.
func (d *Decoder) Close() error { return d.m.Close() }
