package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runLosses(call kernel.Call) error {
	return e.runExperts(call)
}
