package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

func (e engine[T]) runExperts(call kernel.Call) error {
	switch c := call.(type) {
	case kernel.GatedExperts:
		return e.gatedExperts(c)
	case kernel.GatedExpertsGrad:
		return e.gatedExpertsGrad(c)
	case kernel.ExpertLoad:
		expertLoad(c)
	case kernel.MeanWeights:
		meanWeights[T](c)
	default:
		return e.runDecoding(call)
	}
	return nil
}
