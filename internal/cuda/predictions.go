package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) predictions(c kernel.Predictions) error { return kernel.Unsupported(c) }

func (d *Device) predictedClasses(c kernel.PredictedClasses) error { return kernel.Unsupported(c) }
