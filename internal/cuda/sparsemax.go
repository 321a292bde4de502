package cuda

import (
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// sparseMax cuts no line into parts, since the number of rounds depends on the data.
func (d *Device) sparseMax(c kernel.SparseMax) error {
	const longest = math.MaxInt32 / 2
	if c.Length > longest {
		return fmt.Errorf("the axis has %d elements; on a GPU, want at most %d", c.Length, longest)
	}
	k := lineKernel{source: "sparsemax", name: "sparseMaxRows", stored: c.X.Type}
	team := min(ceilPow2(kernel.CeilDiv(vectorsOf(c.Lines, c.Length, k), rowDepth)), maxThreads)
	threads := team
	switch {
	case c.Inner > 1:
		k.name, team, threads = "sparseMaxColumns", int(d.planColumns(c.Lines).team), columnThreads
	case team <= warp:
		threads = shortRowThreads
	}
	a := sparseMaxArgs{x: c.X.Device, out: c.Y.Device, partition: partition{
		lines: int64(c.Count()), length: int64(c.Length), inner: int64(c.Inner), pitch: int64(c.Length), team: int64(team), parts: 1, partLength: int64(c.Length),
	}}
	return launch(d, kernelOf(k.source, k.name, k.stored), grid{blocks: kernel.CeilDiv(c.Count(), threads/team), threads: threads}, a)
}

func (d *Device) sparseMaxGrad(c kernel.SparseMaxGrad) error {
	a := sparseMaxArgs{x: c.DY.Device, y: c.Y.Device, out: c.DX.Device}
	k := lineKernel{source: "sparsemax", name: "sparseMaxGrad", stored: c.DX.Type, inputs: 2, gathers: true, emits: true}
	return launchOnLines(d, k, c.Lines, &a, &a.partition)
}
