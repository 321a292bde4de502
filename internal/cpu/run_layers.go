package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runLayers(call kernel.Call) error {
	switch c := call.(type) {
	case kernel.RotaryAngles:
		return e.rotaryAngles(c)
	case kernel.DocumentPositions:
		documentPositions(c)
	default:
		return e.runLosses(call)
	}
	return nil
}
