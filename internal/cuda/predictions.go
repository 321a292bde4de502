package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) predictions(c kernel.Predictions) error {
	a := predictionsArgs{
		scale: c.Scale, cap: c.Cap, gain: c.Gain(), ignore: c.Ignore, firstRow: int64(c.Tile.FirstRow), rowIDs: c.Tile.RowIDs.Device,
		logits: c.Logits.Device, likeliest: c.Class.Device, entropy: c.Entropy.Device,
	}
	if c.Labels.Type.IsIndex() {
		a.labels = indicesOf(c.Labels)
	}
	k := lineKernel{source: "predictions", name: "predictions", stored: c.Logits.Type, inputs: 1, gathers: true, shifts: true}
	return launchOnLines(d, k, c.Lines(), &a, &a.partition)
}

func (d *Device) predictedClasses(c kernel.PredictedClasses) error {
	a := predictedClassesArgs{rows: int64(c.Indices.Len), likeliest: c.Class.Device, classes: c.Indices.Device}
	return launch(d, kernelOf("predictions", "predictedClasses", c.Class.Type), oneEach(c.Indices.Len), a)
}
