package program

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// AddEpilogues makes a Map that follows a product a part of it, so that the Map finds the product in
// the cache or in registers. gains says whether the back end is any faster for that. It is given a symbolic call.
func AddEpilogues(p Program, gains func(kernel.MatMul) bool) Program {
	e := editor{slices.Clone(p), usesOf(p)}
	latest := -1 // of the instructions that multiply, since the product's factors have to wait for the Map
	for i, in := range p {
		if flops, _ := in.Flops(); flops > 0 {
			latest = i
		}
		if latest < 0 || in.computeType() == 0 || in.Ordered {
			continue
		}
		if joined, ok := e.withEpilogue(latest, i, gains); ok {
			e.set(latest, Instruction{})
			e.set(i, joined)
			latest = -1
		}
	}
	return e.finished()
}

// withEpilogue joins the product at first to the Map at second, if that is the first to read it.
func (e editor) withEpilogue(first, second int, gains func(kernel.MatMul) bool) (Instruction, bool) {
	var d draft
	c, isProduct := d.callOf(e.Program[first]).(kernel.MatMul)
	result, in := d.whole(c.C), e.Program[second]
	if !isProduct || result == nil || c.Batch != 1 || c.StrideC != 0 || c.Epilogue != nil || result.Len() != c.M*c.N {
		return Instruction{}, false
	}
	m, input := in.Op.(Map), slices.Index(in.Reads, result)
	if input < 0 || e.readers[result][0] != second || slices.Contains(in.Reads[input+1:], result) ||
		!m.Views[input].plain() || in.Writes[0].Len() != result.Len() {
		return Instruction{}, false
	}
	// A product that nothing else needs is made where one of the outputs will be.
	over := slices.IndexFunc(in.Writes, func(v *Value) bool { return v.Type == result.Type })
	if over >= 0 && e.onlyFor(result, second) {
		c.C = d.buffer(in.Writes[over])
	}
	epilogue := kernel.Map{Formula: swapInputs(m.Formula, 0, input), Out: d.buffers(in.Writes)}
	for i, view := range m.Views {
		b := d.buffer(in.Reads[i]).From(view.Offset)
		if view.Packed() {
			b = b.Slice(0, result.Len())
		}
		epilogue.In, epilogue.Layouts = append(epilogue.In, b), append(epilogue.Layouts, view.Layout)
	}
	epilogue.In[input], epilogue.Layouts[input] = epilogue.In[0], epilogue.Layouts[0]
	epilogue.In[0], epilogue.Layouts[0] = c.C, kernel.Layout{}
	c.Epilogue = &epilogue
	return d.instruction(c, " then "+Map{epilogue.Formula, m.Views}.String(), e.Program[first], in), gains(c)
}

func swapInputs(f kernel.Formula, i, j int) kernel.Formula {
	f.Terms = slices.Clone(f.Terms)
	for at, term := range f.Terms {
		if term.Kind == kernel.InputTerm && (term.Func == i || term.Func == j) {
			f.Terms[at].Func = i + j - term.Func
		}
	}
	return f
}
