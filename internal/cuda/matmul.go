package cuda

import (
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// mixedProduct is the error for a product of float32 and a half type.
func mixedProduct(a, b, c kernel.Buffer) error {
	return fmt.Errorf("%w: the GPU has no product of %v and %v into %v; cast the input to the type of the weights", errors.ErrUnsupported, a.Type, b.Type, c.Type)
}

// matMul cuts the last few elements off a long side that lies along memory, and multiplies
// them apart. cuBLAS is several times slower unless such a side is whole vectors.
func (d *Device) matMul(c kernel.MatMul) error {
	const vector, long = 8, 1024
	if c.Mixed() {
		return mixedProduct(c.A, c.B, c.C)
	}
	if c.Epilogue != nil {
		return d.matMulWithEpilogue(c)
	}
	c.StrideA, c.StrideB, c.StrideC = c.Strides()
	if c.Batch > 1 || !c.A.Type.IsHalf() || (c.StrideA|c.StrideB|c.StrideC)%vector != 0 {
		return d.multiply(c)
	}
	step := func(across bool, stride int) int {
		if across {
			return stride
		}
		return 1
	}
	rest := c
	switch {
	case c.N > long && c.N%vector != 0:
		c.N, rest.N = c.N/vector*vector, c.N%vector
		rest.B, rest.C, rest.Bias = c.B.From(c.N*step(c.TransB, c.StrideB)), c.C.From(c.N), c.Bias.From(c.N)
	case c.M > long && c.M%vector != 0 && c.TransA:
		c.M, rest.M = c.M/vector*vector, c.M%vector
		rest.A, rest.C = c.A.From(c.M), c.C.From(c.M*c.StrideC)
	case c.K > long && c.K%vector != 0 && (!c.TransA || c.TransB) && !c.Bias.Present() && c.StrideC == c.N:
		if c.C.Type.IsHalf() {
			return d.throughFloat32(c)
		}
		c.K, rest.K, rest.Accumulate = c.K/vector*vector, c.K%vector, true
		rest.A, rest.B = c.A.From(c.K*step(c.TransA, c.StrideA)), c.B.From(c.K*step(!c.TransB, c.StrideB))
	default:
		return d.multiply(c)
	}
	if err := d.matMul(c); err != nil {
		return err
	}
	return d.multiply(rest)
}

// matMulWithEpilogue is one kernel if the epilogue only adds. cuBLASLt's activations are not ours:
// its GELU is the approximation by tanh, and its ReLU promises nothing of NaN and differs from Rectify at −Inf.
func (d *Device) matMulWithEpilogue(c kernel.MatMul) error {
	if err := d.readyCUBLAS(c); err != nil {
		return err
	}
	addend, isRow := c.Addend()
	if addend.Present() {
		fused := c
		if isRow {
			fused.Bias, addend = addend, kernel.Buffer{}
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
