package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// matMul cuts the last few elements off a long side that lies along memory, and multiplies
// them apart. cuBLAS is several times slower unless such a side is whole vectors.
func (d *Device) matMul(c kernel.MatMul) error {
	const vector, long = 8, 1024
	if c.Epilogue != nil {
		return d.matMulWithEpilogue(c)
	}
	if c.Mixed() {
		return d.mixedMatMul(c)
	}
	c.StrideA, c.StrideB, c.StrideC = c.Strides()
	if c.Batch > 1 || !c.A.Type.IsHalf() || (c.StrideA|c.StrideB|c.StrideC)%vector != 0 {
		return d.multiply(c)
	}
	var rest kernel.MatMul
	switch {
	case c.N > long && c.N%vector != 0:
		c, rest = cutColumns(c, c.N/vector*vector)
	case c.M > long && c.M%vector != 0 && c.TransA:
		c, rest = cutRows(c, c.M/vector*vector)
	case c.K > long && c.K%vector != 0 && (!c.TransA || c.TransB) && !c.Bias.Present() && c.StrideC == c.N:
		if c.C.Type.IsHalf() {
			return d.throughFloat32(c)
		}
		c, rest = cutDepth(c, c.K/vector*vector)
	default:
		return d.multiply(c)
	}
	if err := d.matMul(c); err != nil {
		return err
	}
	return d.multiply(rest)
}

// cutRows makes two products of one whose strides are filled in. The first has m rows.
func cutRows(c kernel.MatMul, m int) (first, rest kernel.MatMul) {
	first, rest = c, c
	first.M, rest.M = m, c.M-m
	rest.A, rest.C = c.A.From(m*stepAlong(!c.TransA, c.StrideA)), c.C.From(m*c.StrideC)
	return first, rest
}

// cutColumns is like cutRows.
func cutColumns(c kernel.MatMul, n int) (first, rest kernel.MatMul) {
	first, rest = c, c
	first.N, rest.N = n, c.N-n
	rest.B, rest.C, rest.Bias = c.B.From(n*stepAlong(c.TransB, c.StrideB)), c.C.From(n), c.Bias.From(n)
	return first, rest
}

// cutDepth is like cutRows. The rest adds to the first.
func cutDepth(c kernel.MatMul, k int) (first, rest kernel.MatMul) {
	first, rest = c, c
	first.K, rest.K, rest.Accumulate, rest.Bias = k, c.K-k, true, kernel.Buffer{}
	rest.A, rest.B = c.A.From(k*stepAlong(c.TransA, c.StrideA)), c.B.From(k*stepAlong(!c.TransB, c.StrideB))
	return first, rest
}

// stepAlong is the distance between neighbours on an axis of a matrix, which goes across its stored rows or along them.
func stepAlong(across bool, stride int) int {
	if across {
		return stride
	}
	return 1
}

// matMulWithEpilogue is one kernel if the epilogue only adds. cuBLASLt's activations are not ours:
// its GELU is the approximation by tanh, and its ReLU promises nothing of NaN and differs from Rectify at −Inf.
func (d *Device) matMulWithEpilogue(c kernel.MatMul) error {
	if err := d.readyCUBLAS(c); err != nil {
		return err
	}
	addend, isRow := c.Addend()
	if addend.Present() && !c.Mixed() {
		fused := c
		if isRow {
			fused.Bias, addend = addend, kernel.Buffer{}
		}
		if done, err := d.multiplyShallow(fused, addend); done {
			return err
		}
		if done, err := d.multiplyAndAdd(fused, addend); done || err != nil {
			return err
		}
	}
	epilogue := c.Epilogue
	c.Epilogue = nil
	if err := d.matMul(c); err != nil {
		return err
	}
	return d.Run("", *epilogue)
}

// throughFloat32 lets a product in two parts be rounded once.
func (d *Device) throughFloat32(c kernel.MatMul) error {
	result := c.C.Slice(0, c.M*c.N)
	sums, err := d.workspace(2 * result.Bytes())
	if err != nil {
		return err
	}
	c.C = sums.As(kernel.Float32)
	if err := d.matMul(c); err != nil {
		return err
	}
	return d.cast(kernel.Cast{Src: c.C, Dst: result})
}
