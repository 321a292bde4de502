package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) cast(c kernel.Cast) error {
	return d.mapElements("cast", mapArgs{function: int64(c.Src.Type)}, c.Dst, c.Src)
}

func drawsOf(c kernel.Dropout) draws {
	d := draws{stream: int64(c.Stream), least: int64(c.Least()), factor: 1 / (1 - c.Rate)}
	if c.Seed.Present() {
		d.seed = indicesOf(c.Seed)
	}
	return d
}

func (d *Device) mapElements(name string, a mapArgs, out kernel.Buffer, in ...kernel.Buffer) error {
	a.n, a.out = int64(out.Len), out.Device
	var operands [2]kernel.Buffer
	copy(operands[:], in)
	a.a, a.aStep = operands[0].Device, flag(operands[0].Len > 1)
	a.b, a.bStep = operands[1].Device, flag(operands[1].Len > 1)
	perThread := max(vectorBytes/out.Type.Size(), 4)
	return launch(d, kernelOf("elementwise", name, out.Type), oneEach(kernel.CeilDiv(out.Len, perThread)), a)
}
