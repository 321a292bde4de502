package cuda

import (
	"cmp"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// inVectors reports whether rows of some length, of the first operand's type, are whole vectors, and every operand is aligned.
func inVectors(length int, operands []kernel.Buffer) bool {
	misaligned := func(b kernel.Buffer) bool { return b.Device%vectorBytes != 0 }
	return length*operands[0].Type.Size()%vectorBytes == 0 && !slices.ContainsFunc(operands, misaligned)
}

// widthFor picks a kernel that takes whole vectors if it can, and tells how many elements it takes at a time.
func widthFor(source, name string, length int, operands ...kernel.Buffer) (kernelName, int) {
	stored := operands[0].Type
	if !inVectors(length, operands) {
		return kernelOf(source, name+"Singly", stored), 1
	}
	return kernelOf(source, name+"Vectors", stored), vectorBytes / stored.Size()
}

func (d *Device) sumSquares(c kernel.SumSquares) error {
	g := grid{blocks: 2 * d.multiprocessors, threads: maxThreads}
	sums := kernel.NewHost(kernel.Float64, kernel.CeilDiv(len(c.X), mostTensors)*g.blocks)
	partials, err := d.workspace(sums.Bytes())
	if err != nil {
		return err
	}
	next := partials.Device
	for tensors := range slices.Chunk(c.X, mostTensors) {
		a := squaresArgs{count: int64(len(tensors)), scale: cmp.Or(c.Scale, 1), partials: next}
		for i, x := range tensors {
			a.tensors[i], a.lengths[i] = x.Device, int64(x.Len)
		}
		if err := launch(d, kernelOf("squares", "sumSquares", c.X[0].Type), g, a); err != nil {
			return err
		}
		next += uint64(g.blocks * kernel.Float64.Size())
	}
	err = d.Download(sums, partials)
	for _, sum := range kernel.Elements[float64](sums) {
		*c.Total += sum
	}
	return err
}
