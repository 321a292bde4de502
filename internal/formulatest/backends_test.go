// Package formulatest tests kernel.Map on every instruction set, and on the GPU if there is one.
package formulatest

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/cuda"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

var floatTypes = []kernel.Type{kernel.Float32, kernel.Float64, kernel.Float16, kernel.BFloat16}

// backend runs calls whose buffers lie in an arena on the host.
type backend struct {
	*testing.T
	gpu *cuda.Device // or nil
}

var openGPU = sync.OnceValues(func() (*cuda.Device, error) { return cuda.Open(0) })

func onEach(t *testing.T, test func(b backend)) {
	for _, isa := range simd.Available() {
		t.Run(isa.Name, func(t *testing.T) {
			defer cpu.Force(isa)()
			test(backend{T: t})
		})
	}
	t.Run("gpu", func(t *testing.T) {
		gpu, err := openGPU()
		if errors.Is(err, cuda.ErrNoDevice) {
			t.Skip(err)
		}
		require.NoError(t, err)
		test(backend{t, gpu})
	})
}

// arena holds buffers, with guard bytes round each.
type arena struct {
	memory kernel.Buffer
	used   int
}

const guardBytes, guardValue = 64, 0xa5

// newArena has room for so many buffers of n elements.
func newArena(buffers, n int) *arena {
	a := &arena{memory: kernel.NewHost(kernel.Uint8, buffers*(8*n+4*guardBytes))}
	all := kernel.Elements[byte](a.memory)
	for i := range all {
		all[i] = guardValue
	}
	return a
}

// buffer begins skip elements past a cache line.
func (a *arena) buffer(t kernel.Type, n, skip int) kernel.Buffer {
	start := kernel.RoundUp(a.used+guardBytes, kernel.Alignment) + skip*t.Size()
	a.used = start + n*t.Size()
	return a.memory.Slice(start, n*t.Size()).As(t)
}

func (a *arena) offsetOf(b kernel.Buffer) int { return int(uintptr(b.Host) - uintptr(a.memory.Host)) }

// run runs c, and checks that it changes nothing but its outputs.
func (b backend) run(a *arena, c kernel.Map) {
	b.Helper()
	a.memory.Len = a.used + guardBytes
	after := kernel.Elements[byte](a.memory)
	want := bytes.Clone(after)
	if b.gpu == nil {
		require.NoError(b, cpu.Backend{}.Run("test", c))
	} else {
		require.NoError(b, b.gpu.Use(func() error { return b.runOnGPU(a, c) }))
	}
	for _, out := range c.Out {
		copy(want[a.offsetOf(out):], kernel.Elements[byte](out))
	}
	require.True(b, bytes.Equal(want, after), "memory outside the outputs changed: %+v", c)
}

func (b backend) runOnGPU(a *arena, c kernel.Map) error {
	mirror, err := b.gpu.Alloc(kernel.Uint8, a.memory.Len)
	if err != nil {
		return err
	}
	c.In, c.Out = slices.Clone(c.In), slices.Clone(c.Out)
	for _, buffers := range [][]kernel.Buffer{c.In, c.Out} {
		for i, host := range buffers {
			buffers[i] = mirror.Slice(a.offsetOf(host), host.Bytes()).As(host.Type)
		}
	}
	return errors.Join(b.gpu.Upload(mirror, a.memory), b.gpu.Run("test", c), b.gpu.Sync(), b.gpu.Download(a.memory, mirror), b.gpu.Free(mirror))
}

// apply runs one term on packed arguments of one type.
func (b backend) apply(stored kernel.Type, term kernel.Term, args ...[]float64) []float64 {
	b.Helper()
	n := len(args[0])
	a := newArena(len(args)+1, n)
	c := kernel.Map{Layouts: make([]kernel.Layout, len(args)), Out: []kernel.Buffer{a.buffer(stored, n, 0)}}
	for i, values := range args {
		c.Terms = append(c.Terms, input(i))
		c.In = append(c.In, a.buffer(stored, n, 0))
		for j, v := range values {
			c.In[i].SetFloat(j, v)
		}
		term.Args[i] = i
	}
	c.Terms, c.Results = append(c.Terms, term), []int{len(args)}
	b.run(a, c)
	return valuesOf(c.Out[0])
}

func valuesOf(b kernel.Buffer) []float64 {
	values := make([]float64, b.Len)
	for i := range values {
		values[i] = b.Float(i)
	}
	return values
}

// rounded gives the values as a buffer of type t would hold them.
func rounded(t kernel.Type, values []float64) []float64 {
	b := kernel.NewHost(t, len(values))
	for i, v := range values {
		b.SetFloat(i, v)
	}
	return valuesOf(b)
}
