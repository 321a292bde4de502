package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runLosses(call kernel.Call) error {
	switch c := call.(type) {
	case kernel.Predictions:
		e.predictions(c)
	case kernel.PredictedClasses:
		predictedClasses[T](c)
	case kernel.DivergenceShards:
		divergenceShards[T](c)
	default:
		return e.runExperts(call)
	}
	return nil
}
