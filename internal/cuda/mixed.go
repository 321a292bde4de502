package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// mostWidened bounds the elements that a mixed product has in float32 copies at a time.
const mostWidened = 16 << 20

// mixedMatMul multiplies in float32, since cuBLAS takes no factors of two types, and tensor cores would round the wider.
// It halves the product until the float32 copies of its half matrices are small.
func (d *Device) mixedMatMul(c kernel.MatMul) error {
	if c.Batch > 1 {
		return d.batchByBatch(c)
	}
	c.StrideA, c.StrideB, c.StrideC = c.Strides()
	ifHalf := func(b kernel.Buffer, n int) int { return int(flag(b.Type.IsHalf())) * n }
	inA, inB, inC := ifHalf(c.A, c.M*c.K), ifHalf(c.B, c.K*c.N), ifHalf(c.C, c.M*c.N)
	m, n, k := min(inA+inC, c.M), min(inB+inC, c.N), min(inA+inB, c.K)
	if inC > 0 { // it is rounded once
		k = 0
	}
	const vector = vectorBytes / 2
	longest := max(m, n, k)
	if inA+inB+inC <= mostWidened || longest < 2*vector {
		return d.multiplyWidened(c)
	}
	cut := cutDepth
	switch longest {
	case m:
		cut = cutRows
	case n:
		cut = cutColumns
	}
	first, rest := cut(c, longest/2/vector*vector)
	if err := d.mixedMatMul(first); err != nil {
		return err
	}
	return d.mixedMatMul(rest)
}

func (d *Device) batchByBatch(c kernel.MatMul) error {
	for i := range c.Batch {
		one := c
		one.Batch, one.A, one.B, one.C = 1, c.A.From(i*c.M*c.K), c.B.From(i*c.K*c.N), c.C.From(i*c.M*c.N)
		if err := d.mixedMatMul(one); err != nil {
			return err
		}
	}
	return nil
}

func (d *Device) multiplyWidened(c kernel.MatMul) error {
	var calls kernel.Sequence
	if err := d.cutWorkspace(func(s *kernel.Scratch) { calls = widenedProduct(c, s) }); err != nil {
		return err
	}
	return calls.RunOn(d, "")
}

// widenedProduct is c, between the copies of its half matrices to float32 and back.
func widenedProduct(c kernel.MatMul, s *kernel.Scratch) kernel.Sequence {
	var calls kernel.Sequence
	widen := func(b *kernel.Buffer, stride *int, rows, columns int, transposed bool) {
		if transposed {
			rows, columns = columns, rows
		}
		if b.Type.IsHalf() {
			wide := s.Take(kernel.Float32, rows*columns)
			calls = append(calls, kernel.Map{Formula: kernel.Identity, Layouts: []kernel.Layout{matrixLayout(rows, columns, *stride)}, In: []kernel.Buffer{*b}, Out: []kernel.Buffer{wide}})
			*b, *stride = wide, 0
		}
	}
	wide := c
	widen(&wide.A, &wide.StrideA, c.M, c.K, c.TransA)
	widen(&wide.B, &wide.StrideB, c.K, c.N, c.TransB)
	widen(&wide.Bias, new(int), 1, c.N, false)
	if !c.C.Type.IsHalf() {
		return append(calls, wide)
	}
	wide.C, wide.StrideC = s.Take(kernel.Float32, c.M*c.N), 0
	return append(calls, wide, kernel.Map{
		Formula: kernel.Identity, Layouts: []kernel.Layout{{}}, In: []kernel.Buffer{wide.C},
		Out: []kernel.Buffer{c.C}, OutLayouts: []kernel.Layout{matrixLayout(c.M, c.N, c.StrideC)},
	})
}

func matrixLayout(rows, columns, stride int) kernel.Layout {
	return kernel.Layout{Shape: []int{rows, columns}, Strides: []int{stride, 1}}
}
