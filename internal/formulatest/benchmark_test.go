package formulatest

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// workloads calls measure on some formulas of two inputs, with buffers from alloc.
func workloads(b *testing.B, sizes []int, alloc func(kernel.Type, int) kernel.Buffer, measure func(*testing.B, kernel.Map)) {
	const cols = 64
	for _, stored := range []kernel.Type{kernel.Float32, kernel.BFloat16} {
		for _, n := range sizes {
			x, y, out := alloc(stored, n), alloc(stored, n), alloc(stored, n)
			run := func(name string, strides []int, terms ...kernel.Term) {
				c := kernel.Map{
					Formula: kernel.Formula{Terms: slices.Concat([]kernel.Term{input(0), input(1)}, terms), Results: []int{len(terms) + 1}},
					Layouts: []kernel.Layout{{}, {Shape: []int{n / cols, cols}, Strides: strides}},
					In:      []kernel.Buffer{x, y}, Out: []kernel.Buffer{out},
				}
				b.Run(fmt.Sprintf("%v/%d/%s", stored, n, name), func(b *testing.B) {
					b.SetBytes(int64(2*x.Bytes() + (c.Layouts[1].Offset(n-1)+1)*stored.Size()))
					measure(b, c)
				})
			}
			packed := []int{cols, 1}
			run("add", packed, binary(kernel.Add, 0, 1))
			run("swiglu", packed, activation(kernel.SwiGLU, 0, 1))
			run("chain", packed, binary(kernel.Mul, 0, 1), constant(0.5), binary(kernel.Add, 2, 3), unary(kernel.Sigmoid, 4), binary(kernel.Mul, 5, 0))
			run("bias-gelu", []int{0, 1}, binary(kernel.Add, 0, 1), activation(kernel.GELU, 2))
			run("column", []int{1, 0}, binary(kernel.Mul, 0, 1))
		}
	}
}

func BenchmarkMapOnCPU(b *testing.B) {
	ones := func(t kernel.Type, n int) kernel.Buffer {
		buffer := kernel.NewHost(t, n)
		require.NoError(b, cpu.Backend{}.Run("fill", kernel.Fill{Value: 1, Dst: buffer}))
		return buffer
	}
	workloads(b, []int{64, 1 << 14, 1 << 24}, ones, func(b *testing.B, c kernel.Map) {
		task, err := cpu.Backend{}.Prepare("map", c)
		require.NoError(b, err)
		for b.Loop() {
			err = task()
		}
		require.NoError(b, err)
	})
}

func BenchmarkMapOnGPU(b *testing.B) {
	gpu, err := openGPU()
	if err != nil {
		b.Skip(err)
	}
	ones := func(t kernel.Type, n int) (buffer kernel.Buffer) {
		require.NoError(b, gpu.Use(func() error {
			buffer, err = gpu.Alloc(t, n)
			if err != nil {
				return err
			}
			return gpu.Run("fill", kernel.Fill{Value: 1, Dst: buffer})
		}))
		return buffer
	}
	workloads(b, []int{1 << 26}, ones, func(b *testing.B, c kernel.Map) {
		require.NoError(b, gpu.Use(func() error {
			task, err := gpu.Prepare("map", c)
			if err != nil {
				return err
			}
			b.ResetTimer()
			for range b.N {
				err = errors.Join(err, task())
			}
			return errors.Join(err, gpu.Sync())
		}))
	})
}
