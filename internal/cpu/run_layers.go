package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runLayers(call kernel.Call) error {
	return e.runLosses(call)
}
