package cuda

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (d *Device) runMap(c kernel.Map) error {
	task, err := d.prepareMap(c)
	if err != nil {
		return err
	}
	return task()
}

func (d *Device) prepareMap(c kernel.Map) (kernel.Task, error) {
	if err := c.Check(); err != nil {
		return nil, err
	}
	n := c.Len()
	if n == 0 {
		return func() error { return nil }, nil
	}
	plan := planFormula(c)
	name := kernelOf(plan.key(), formulaEntry, plan.newestType())
	if err := d.compileFormula(name, plan); err != nil {
		return nil, err
	}
	args := formulaArgs{groups: uint64(n / plan.lanes), tail: uint64(n % plan.lanes)}
	for i, b := range slices.Concat(c.In, c.Out) {
		args.operands[i] = b.Device
	}
	g := oneEach(kernel.CeilDiv(n/plan.lanes, plan.unroll))
	if plan.hasTail {
		g.blocks++
	}
	return func() error { return launch(d, name, g, args) }, nil
}

func (d *Device) compileFormula(name kernelName, plan formulaPlan) error {
	if _, ok := d.functions[name]; ok {
		return nil
	}
	if err := d.checkType(name.stored); err != nil {
		return err
	}
	text, err := printFormula(plan)
	if err != nil {
		return err
	}
	f, err := d.compile([]byte(text), name.name)
	if err != nil {
		return fmt.Errorf("kernel %s: %w", name.name, err)
	}
	d.functions[name] = f
	return nil
}

// formulaArgs is the argument of a printed kernel. The length is here, so that one kernel serves many.
type formulaArgs struct {
	groups, tail uint64
	operands     [kernel.MaxMapOperands]uint64
}

// formulaPlan is all that the text of a kernel depends on. A thread takes unroll groups of lanes
// adjacent elements. Elements that make no whole group are the tail, which the last block takes.
type formulaPlan struct {
	kernel.Formula
	operands      []formulaOperand // the inputs, and then the outputs
	lanes, unroll int
	hasTail       bool
	wide          bool // offsets need 64 bits
}

// formulaOperand says how a group is read or written.
type formulaOperand struct {
	stored    kernel.Type
	layout    kernel.Layout // the length of its first axis is not used
	withinRow bool          // no group crosses the end of a row
	width     int           // the elements in one access
}

func planFormula(c kernel.Map) formulaPlan {
	n, buffers := c.Len(), slices.Concat(c.In, c.Out)
	p := formulaPlan{Formula: c.Formula, lanes: vectorBytes, unroll: 1, operands: make([]formulaOperand, len(buffers))}
	reach := n
	for i, b := range buffers {
		o := &p.operands[i]
		o.stored = b.Type
		if i < len(c.In) {
			o.layout = c.Layouts[i].Simplified()
		} else {
			o.layout = c.OutLayout(i - len(c.In)).Simplified()
		}
		reach = max(reach, o.layout.Offset(n-1))
		// With one access for each group, a warp covers memory without gaps.
		if i >= len(c.In) {
			p.lanes = min(p.lanes, widestAccess(b, o.layout, vectorBytes))
		} else if o.layout.Packed() {
			p.lanes = min(p.lanes, vectorBytes/b.Type.Size())
		}
		if i >= len(c.In) && !o.layout.Packed() { // a group is stored at once, so it must not cross the end of a row
			length, stride := o.layout.Row(n)
			p.lanes = min(p.lanes, length&-length)
			if stride != 1 {
				p.lanes = 1
			}
		}
	}
	p.hasTail, p.wide = n%p.lanes != 0, reach >= math.MaxInt32

	loadedBytes := 0
	for i, b := range buffers {
		o := &p.operands[i]
		length, stride := o.layout.Row(n)
		o.withinRow, o.width = len(o.layout.Shape) <= 1 || length%p.lanes == 0, 1
		if o.withinRow && stride == 1 {
			o.width = widestAccess(b, o.layout, p.lanes)
		}
		if i < len(c.In) && !slices.Contains(o.layout.Strides, 0) {
			loadedBytes += p.lanes * b.Type.Size()
		}
	}
	// Memory is kept busy only if each thread has enough bytes in flight.
	const bytesInFlight, mostUnrolled, leastGroups = 32, 4, 1 << 18
	if n/p.lanes >= leastGroups {
		p.unroll = min(kernel.CeilDiv(bytesInFlight, max(loadedBytes, 1)), mostUnrolled)
	}
	return p
}

// widestAccess is the most elements, up to a power of two, to which every row of b is aligned.
func widestAccess(b kernel.Buffer, l kernel.Layout, most int) int {
	width := min(most, vectorBytes/b.Type.Size())
	misaligns := func(stride int) bool { return stride%width != 0 }
	rowStrides := l.Strides[:max(len(l.Strides)-1, 0)]
	for width > 1 && (b.Device%uint64(width*b.Type.Size()) != 0 || slices.ContainsFunc(rowStrides, misaligns)) {
		width /= 2
	}
	return width
}

func (p formulaPlan) computed() kernel.Type { return p.operands[0].stored.Compute() }

func (p formulaPlan) firstOutput() int { return len(p.operands) - len(p.Results) }

// newestType is bfloat16 if the kernel needs a card that has it, and otherwise the type that it computes in.
func (p formulaPlan) newestType() kernel.Type {
	stores := slices.ContainsFunc(p.operands, func(o formulaOperand) bool { return o.stored == kernel.BFloat16 })
	rounds := slices.ContainsFunc(p.Terms, func(t kernel.Term) bool { return t.Kind == kernel.RoundTerm && t.Func == int(kernel.BFloat16) })
	if stores || rounds {
		return kernel.BFloat16
	}
	return p.computed()
}

// key is equal for two plans only if their kernels are. It is far cheaper to make than the text.
func (p formulaPlan) key() string {
	key := make([]byte, 0, 256)
	put := func(numbers ...int) {
		key = binary.AppendUvarint(key, uint64(len(numbers)))
		for _, v := range numbers {
			key = binary.AppendUvarint(key, uint64(v))
		}
	}
	put(len(p.Terms), p.lanes, p.unroll, int(flag(p.hasTail)), int(flag(p.wide)))
	put(p.Results...)
	for _, t := range p.Terms {
		put(int(t.Kind), t.Func, t.Args[0], t.Args[1], t.Args[2])
		key = binary.AppendUvarint(key, math.Float64bits(t.Value))
	}
	for _, o := range p.operands {
		put(int(o.stored), o.width, int(flag(o.withinRow)))
		put(o.layout.Strides...)
		put(o.layout.Shape[min(len(o.layout.Shape), 1):]...)
	}
	return string(key)
}
