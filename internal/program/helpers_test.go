package program

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// testOp is an op that no pass can see into.
type testOp struct {
	name string
	call func(reads, writes []kernel.Buffer) kernel.Call
}

func (o testOp) String() string { return o.name }

func (o testOp) Call(reads, writes []kernel.Buffer) kernel.Call { return o.call(reads, writes) }

// builder writes small programs.
type builder struct {
	Program
	t kernel.Type
}

func newBuilder() *builder { return &builder{t: kernel.Float32} }

func (b *builder) input(name string, shape ...int) *Value {
	return &Value{Name: name, Type: b.t, Shape: shape, Role: Input, External: true}
}

func result(name string, v *Value) *Value {
	v.Name, v.Role = name, Result
	return v
}

func (b *builder) add(op Op, shape []int, reads ...*Value) *Value {
	out := &Value{Type: b.t, Shape: shape}
	b.Program = append(b.Program, Inspect(Instruction{Op: op, Reads: reads, Writes: []*Value{out}}))
	return out
}

func (b *builder) term(term kernel.Term, reads ...*Value) *Value {
	m := Map{Views: make([]View, len(reads))}
	for i := range reads {
		m.Terms = append(m.Terms, kernel.Term{Kind: kernel.InputTerm, Func: i})
		term.Args[i] = i
	}
	m.Terms, m.Results = append(m.Terms, term), []int{len(reads)}
	return b.add(m, reads[0].Shape, reads...)
}

func (b *builder) unary(f kernel.UnaryFunc, x *Value) *Value {
	return b.term(kernel.Term{Kind: kernel.UnaryTerm, Func: int(f)}, x)
}

func (b *builder) binary(f kernel.BinaryFunc, x, y *Value) *Value {
	return b.term(kernel.Term{Kind: kernel.BinaryTerm, Func: int(f)}, x, y)
}

func (b *builder) view(x *Value, offset int, shape, strides []int) *Value {
	return b.add(testOp{"view", func(reads, writes []kernel.Buffer) kernel.Call {
		return kernel.StridedCopy{Shape: shape, SrcStrides: strides, DstStrides: kernel.PackedStrides(shape), Src: reads[0].From(offset), Dst: writes[0]}
	}}, shape, x)
}

func (b *builder) reshape(x *Value, shape ...int) *Value {
	return b.view(x, 0, shape, kernel.PackedStrides(shape))
}

// sum adds the rows of a matrix.
func (b *builder) sum(x *Value) *Value {
	return b.add(testOp{"sum", func(reads, writes []kernel.Buffer) kernel.Call {
		return kernel.Reduce{Lines: kernel.Along(x.Shape, 0), X: reads[0], Y: writes[0]}
	}}, x.Shape[1:], x)
}

// product multiplies x, or its transpose, by w.
func (b *builder) product(x, w *Value, transposed bool) *Value {
	c := kernel.MatMul{Batch: 1, M: x.Len() / w.Shape[0], N: w.Shape[1], K: w.Shape[0], TransA: transposed}
	return b.add(testOp{"product", func(reads, writes []kernel.Buffer) kernel.Call {
		c := c
		c.A, c.B, c.C = reads[0], reads[1], writes[0]
		return c
	}}, []int{c.M, c.N}, x, w)
}

// effect copies x in a procedure.
func (b *builder) effect(name string, x *Value) *Value {
	return b.add(testOp{name, func(reads, writes []kernel.Buffer) kernel.Call {
		return kernel.EachRun(func() kernel.Call { return kernel.Copy{Src: reads[0], Dst: writes[0]} })
	}}, x.Shape, x)
}

func requireText(t *testing.T, p Program, lines ...string) {
	t.Helper()
	require.Equal(t, strings.Join(lines, "\n")+"\n", p.String())
}

// run gives the bytes of each result, by name. The inputs depend on their names alone, and the arena starts as NaN.
func run(t *testing.T, p Program) map[string][]byte {
	t.Helper()
	plan := Plan(p)
	arena := kernel.NewHost(kernel.Uint8, plan.Bytes)
	for i := range plan.Bytes {
		kernel.Elements[byte](arena)[i] = 0xff
	}
	memory := map[*Value]kernel.Buffer{}
	for _, block := range plan.Blocks {
		for _, v := range block.Values {
			memory[v] = arena.Slice(block.Offset, block.Bytes).As(v.Type)
		}
	}
	buffers := func(values []*Value) (list []kernel.Buffer) {
		for _, v := range values {
			if !memory[v].Present() {
				require.Equal(t, Input, v.Role)
				memory[v] = randomInput(v)
			}
			list = append(list, memory[v])
		}
		return list
	}
	for _, in := range p {
		require.NoError(t, cpu.Backend{}.Run("", in.Op.Call(buffers(in.Reads), buffers(in.Writes))))
	}
	results := map[string][]byte{}
	for v, b := range memory {
		if v.Role == Result {
			results[v.Name] = kernel.Elements[byte](b)
		}
	}
	require.NotEmpty(t, results)
	return results
}

func randomInput(v *Value) kernel.Buffer {
	var seed [32]byte
	copy(seed[:], v.Name)
	r, b := rand.New(rand.NewChaCha8(seed)), kernel.NewHost(v.Type, v.Len())
	for i := range b.Len {
		b.SetFloat(i, r.Float64()-0.5)
	}
	return b
}
