package ops_test

import (
	"errors"
	"math"
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// simulator is a device in host memory, so that the device machine is tested
// where there is no GPU. New memory is NaN, which shows any read before a write.
type simulator struct {
	mu   sync.Mutex
	live map[unsafe.Pointer]bool
}

func newSimulator() *simulator { return &simulator{live: map[unsafe.Pointer]bool{}} }

func (s *simulator) Use(f func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return f()
}

func poison(b kernel.Buffer) {
	bytes := kernel.Elements[byte](b)
	for i := range bytes {
		bytes[i] = 0xff
	}
}

func (s *simulator) Alloc(t kernel.Type, n int) (kernel.Buffer, error) {
	b := kernel.NewHost(t, n)
	poison(b)
	s.live[b.Host] = true
	return b, nil
}

func (s *simulator) Free(b kernel.Buffer) error {
	if !s.live[b.Host] {
		return errors.New("freed twice, or never allocated")
	}
	delete(s.live, b.Host)
	poison(b)
	return nil
}

func (s *simulator) Upload(dst, host kernel.Buffer) error { return s.Download(dst, host) }

func (*simulator) Download(host, src kernel.Buffer) error {
	if host.Bytes() != src.Bytes() {
		return errors.New("a copy between buffers of two sizes")
	}
	copy(kernel.Elements[byte](host), kernel.Elements[byte](src))
	return nil
}

func (*simulator) WithScratch(bytes int, use func(kernel.Buffer) error) error {
	b := kernel.NewHost(kernel.Uint8, bytes)
	poison(b)
	return use(b)
}

func (*simulator) Sync() error { return nil }

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

var unaryFuncs = map[kernel.UnaryFunc]func(float64) float64{
	kernel.Abs: math.Abs, kernel.Ceil: math.Ceil, kernel.Floor: math.Floor, kernel.Sin: math.Sin, kernel.Cos: math.Cos,
	kernel.Exp: math.Exp, kernel.Log: math.Log, kernel.Log2: math.Log2, kernel.Sqrt: math.Sqrt, kernel.Tanh: math.Tanh,
	kernel.Log1p: math.Log1p, kernel.Expm1: math.Expm1,
	kernel.Sign:        func(x float64) float64 { return math.Copysign(1, x) },
	kernel.Neg:         func(x float64) float64 { return -x },
	kernel.Square:      func(x float64) float64 { return x * x },
	kernel.Cube:        func(x float64) float64 { return x * x * x },
	kernel.Inverse:     func(x float64) float64 { return 1 / x },
	kernel.InverseSqrt: func(x float64) float64 { return 1 / math.Sqrt(x) },
	kernel.Sigmoid:     func(x float64) float64 { return 1 / (1 + math.Exp(-x)) },
	kernel.Softplus:    func(x float64) float64 { return math.Log1p(math.Exp(x)) },
}

func binaryFunc(f kernel.BinaryFunc, a, b float64) float64 {
	return map[kernel.BinaryFunc]float64{
		kernel.Add: a + b, kernel.Sub: a - b, kernel.Mul: a * b, kernel.Div: a / b, kernel.Pow: math.Pow(a, b),
		kernel.Less: truth(a < b), kernel.Greater: truth(a > b), kernel.LessEqual: truth(a <= b),
		kernel.GreaterEqual: truth(a >= b), kernel.Equal: truth(a == b), kernel.NotEqual: truth(a != b),
	}[f]
}

// Run adds the kernels of native ops, which the CPU back end leaves to Gorgonia.
func (s *simulator) Run(op string, call kernel.Call) error {
	switch c := call.(type) {
	case kernel.Sequence:
		return c.RunOn(s, op)
	case kernel.Procedure:
		return c.Run(s, op)
	case kernel.Unary:
		for i := range c.Y.Len {
			c.Y.SetFloat(i, unaryFuncs[c.Func](c.X.Float(i)))
		}
	case kernel.Binary:
		for i := range c.Y.Len {
			c.Y.SetFloat(i, binaryFunc(c.Func, c.A.Float(i%c.A.Len), c.B.Float(i%c.B.Len)))
		}
	case kernel.Reduce:
		if !c.Max {
			return cpu.Backend{}.Run(op, c)
		}
		for line := range c.Count() {
			top := math.Inf(-1)
			for j := range c.Length {
				top = max(top, c.X.Float((line/c.Inner*c.Length+j)*c.Inner+line%c.Inner))
			}
			c.Y.SetFloat(line, top)
		}
	default:
		return cpu.Backend{}.Run(op, call)
	}
	return nil
}
