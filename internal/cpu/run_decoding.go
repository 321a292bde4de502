package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runDecoding(call kernel.Call) error {
	return kernel.Unsupported(call)
}
