package cuda

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// adamWStep takes three launches, however many tensors there are. They find their operands in a table.
func (d *Device) adamWStep(c *kernel.AdamWStep) error {
	// A collective that fails leaves wrong gradients and no fault, so the host must see it end.
	if err := d.links.await(d.stream); err != nil {
		return err
	}
	table, tiles := d.tableOf(c.Tensors)
	var clip, squares, tensors kernel.Buffer
	err := d.cutWorkspace(func(s *kernel.Scratch) {
		clip = s.Take(kernel.Uint8, int(unsafe.Sizeof(adamWClip{})))
		squares, tensors = s.Take(kernel.Float64, 2*tiles), s.Take(kernel.Uint8, table.Bytes())
	})
	if err != nil {
		return err
	}
	if err := d.Upload(tensors, table); err != nil {
		return err
	}
	first := &c.Tensors[0]
	a := adamWStepArgs{
		count: int64(len(c.Tensors)), tiles: int64(tiles),
		beta1: first.Beta1, beta2: first.Beta2, epsilon: first.Epsilon, gradScale: first.GradScale, clipNorm: c.ClipNorm,
		tensors: tensors.Device, squares: squares.Device, clip: clip.Device, fault: d.faults.address(),
	}
	eachTile := grid{blocks: tiles, threads: adamWThreads}
	if c.ClipNorm != 0 {
		err = launch(d, kernelOf("adamw", "sumGradientSquares", first.W.Type), eachTile, a)
	}
	if err == nil {
		err = launch(d, kernelOf("adamw", "clipGradients", first.W.Type), oneBlock, a)
	}
	if err == nil && c.ClipNorm != 0 {
		err = d.DownloadLater(c.Length, clip.Slice(int(unsafe.Offsetof(adamWClip{}.length)), c.Length.Bytes()))
	}
	if err != nil {
		return err
	}
	// Last, so that an error means that no weight has changed.
	return launch(d, kernelOf("adamw", "updateWeights", first.W.Type), eachTile, a)
}

// tableOf returns host memory that is good until the next step.
func (d *Device) tableOf(tensors []kernel.AdamWTensor) (table kernel.Buffer, tiles int) {
	d.adamWTensors = d.adamWTensors[:0]
	for i := range tensors {
		t := &tensors[i]
		least, most := t.Range()
		d.adamWTensors = append(d.adamWTensors, adamWTensor{
			firstTile: int64(tiles), n: int64(t.W.Len), gradientType: int64(t.G.Type), halfType: int64(t.Half.Type),
			decay: t.Decay, stepSize: t.StepSize, rootScale: t.RootScale, least: least, most: most,
			w: t.W.Device, g: t.G.Device, m: t.M.Device, v: t.V.Device, half: t.Half.Device,
		})
		tiles += kernel.CeilDiv(t.W.Len, adamWTile)
	}
	bytes := len(tensors) * int(unsafe.Sizeof(adamWTensor{}))
	return kernel.Buffer{Type: kernel.Uint8, Len: bytes, Host: unsafe.Pointer(&d.adamWTensors[0])}, tiles
}
