package cuda

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// A Map that sums rows has as many threads as some whole rows have groups. Each steps through the tensor by that many,
// so it keeps its columns, and their sums in registers. Those are the rows of partial sums that sumParts adds up.

// mapSumArgs is the argument of such a kernel.
type mapSumArgs struct {
	formulaArgs
	threads  uint64
	partials uint64 // for each output that is summed, a group for each thread
}

func (d *Device) mapAndSum(c kernel.MapAndSum) error {
	if err := c.Check(); err != nil {
		return err
	}
	// With few groups in a row, there would be too many partial sums for the few blocks of sumParts.
	const fewestGroups = 64
	const threadsPerMultiprocessor, fewestRowsPerPart = 1024, 4
	plan, width := planFormula(c.Map), c.Width()
	groups, rows := width/plan.lanes, c.Out[0].Len/width
	if width%plan.lanes != 0 || groups < fewestGroups {
		return d.mapThenSum(c)
	}
	parts := max(min(d.multiprocessors*threadsPerMultiprocessor/groups, rows/fewestRowsPerPart), 1)
	plan.unroll = 1 // the loop does as well, with fewer registers

	var summed []int
	for i, total := range c.Sums {
		if total.Present() {
			summed = append(summed, i)
		}
	}
	name := kernelOf(fmt.Sprint("sum", summed, plan.key()), formulaEntry, plan.newestType())
	if err := d.compileMapAndSum(name, plan, summed); err != nil {
		return err
	}
	partials, err := d.workspace(len(summed) * parts * width * plan.computed().Size())
	if err != nil {
		return err
	}
	args := mapSumArgs{formulaArgs: formulaArgs{groups: uint64(rows * groups)}, threads: uint64(parts * groups), partials: partials.Device}
	for i, b := range slices.Concat(c.In, c.Out) {
		args.operands[i] = b.Device
	}
	if err := launch(d, name, oneEach(parts*groups), args); err != nil {
		return err
	}
	for k, i := range summed {
		ofOutput := partials.As(plan.computed()).Slice(k*parts*width, parts*width)
		if err := d.sumParts(c.Out[i].Type, parts, ofOutput, c.Sums[i]); err != nil {
			return err
		}
	}
	return nil
}

func (d *Device) mapThenSum(c kernel.MapAndSum) error {
	err := d.runMap(c.Map)
	for i, total := range c.Sums {
		if err == nil && total.Present() {
			err = d.reduce(c.Reduction(i))
		}
	}
	return err
}

func (d *Device) compileMapAndSum(name kernelName, plan formulaPlan, summed []int) error {
	if _, ok := d.functions[name]; ok {
		return nil
	}
	if err := d.checkType(name.stored); err != nil {
		return err
	}
	text, err := printMapAndSum(plan, summed)
	if err != nil {
		return err
	}
	f, err := d.compile([]byte(text), name.name)
	if err == nil {
		d.functions[name] = f
	}
	return err
}

func printMapAndSum(plan formulaPlan, summed []int) (string, error) {
	return printKernel(plan, unsafe.Sizeof(mapSumArgs{}), func(p *printer) { p.summingBody(summed) })
}

func (p *printer) summingBody(summed []int) {
	var args mapSumArgs
	p.loadBases()
	groups, threads := p.count(unsafe.Offsetof(args.groups)), p.count(unsafe.Offsetof(args.threads))
	thread := p.arithmetic("mad.lo", p.special("%ctaid.x"), defaultThreads, p.special("%tid.x"))
	p.emit("@!%s ret", p.below(thread, threads))
	sums := make([][]string, len(summed))
	for k := range sums {
		for range p.lanes {
			sums[k] = append(sums[k], p.compute(valueRegister, "mov."+p.float, p.literal(0)))
		}
	}

	first := p.arithmetic("mov", thread)
	p.code.WriteString("$L__rows:\n\t.pragma \"nounroll\";\n")
	own := p.groupsFrom(first, threads, groups)
	for g, values := range p.evaluate(own) {
		for k, output := range summed {
			for lane, value := range values[p.Results[output]] {
				stored := p.rounded(p.operands[p.firstOutput()+output].stored, value)
				p.emit("%sadd.rn.%s %s, %[3]s, %s", own[g].guard, p.float, sums[k][lane], stored)
			}
		}
	}
	p.emit("mad.lo.%s %s, %s, %d, %[2]s", p.offset, first, threads, p.unroll)
	p.emit("@%s bra $L__rows", p.below(first, groups))

	size := p.computed().Size()
	partials := p.compute(addressRegister, "cvta.to.global.u64", p.argument(unsafe.Offsetof(args.partials)))
	perAccess := min(p.lanes, vectorBytes/size)
	for k := range sums {
		group := p.compute(addressRegister, "cvt.u64."+p.offset, p.arithmetic("mad.lo", threads, k, thread))
		address := p.compute(addressRegister, "mad.lo.u64", group, p.lanes*size, partials)
		for lane := 0; lane < p.lanes; lane += perAccess {
			suffix, list := vectorOf(p.float, sums[k][lane:lane+perAccess])
			p.emit("st.global%s [%s+%d], %s", suffix, address, lane*size, list)
		}
	}
	p.emit("ret")
}
