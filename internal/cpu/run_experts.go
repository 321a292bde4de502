package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runExperts(call kernel.Call) error {
	return e.runDecoding(call)
}
