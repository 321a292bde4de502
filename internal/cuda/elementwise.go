package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// mapArgs mirrors MapArgs in elementwise.cu.
type mapArgs struct {
	n, function       int64
	in                [3]uint64
	steps             [3]int64
	out               uint64
	value, otherValue float64
	flag              uint64
	seed              indices
}

func (d *Device) cast(c kernel.Cast) error {
	return d.mapElements("cast", mapArgs{function: int64(c.Src.Type)}, c.Dst, c.Src)
}

func (d *Device) mapElements(name string, a mapArgs, out kernel.Buffer, in ...kernel.Buffer) error {
	a.n, a.out = int64(out.Len), out.Device
	for i, b := range in {
		a.in[i], a.steps[i] = b.Device, flag(b.Len > 1)
	}
	perThread := max(vectorBytes/out.Type.Size(), 4)
	return launch(d, kernelOf("elementwise", name, out.Type), oneEach(kernel.CeilDiv(out.Len, perThread)), a)
}

// adamWArgs mirrors AdamWArgs in elementwise.cu.
type adamWArgs struct {
	n                                   int64
	beta1, beta2, gain1, gain2          float64
	decay, stepSize, rootScale, epsilon float64
	w, g, m, v                          uint64
}

func (d *Device) adamW(c kernel.AdamW) error {
	return launch(d, kernelOf("elementwise", "adamW", c.W.Type), oneEach(c.W.Len), adamWArgs{
		int64(c.W.Len), c.Beta1, c.Beta2, (1 - c.Beta1) * c.GradScale, (1 - c.Beta2) * c.GradScale * c.GradScale,
		c.Decay, c.StepSize, c.RootScale, c.Epsilon, c.W.Device, c.G.Device, c.M.Device, c.V.Device,
	})
}
