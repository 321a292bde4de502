package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) gatedExperts(_ string, c kernel.GatedExperts) error { return kernel.Unsupported(c) }

func (d *Device) gatedExpertsGrad(_ string, c kernel.GatedExpertsGrad) error {
	return kernel.Unsupported(c)
}

func (d *Device) expertLoad(c kernel.ExpertLoad) error { return kernel.Unsupported(c) }

func (d *Device) meanWeights(c kernel.MeanWeights) error { return kernel.Unsupported(c) }
