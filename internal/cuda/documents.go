package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func newDocumentsArgs(ids kernel.Buffer, length int) documentsArgs {
	return documentsArgs{rows: int64(ids.Len / length), length: int64(length), ids: indicesOf(ids)}
}

func (d *Device) findDocuments(a documentsArgs) error {
	threads := threadsFor(int(a.length))
	return launch(d, kernelOf("documents", "findDocuments", kernel.Float32), grid{blocks: int(a.rows), threads: threads}, a)
}

func (d *Device) documentPositions(c kernel.DocumentPositions) error {
	a := newDocumentsArgs(c.IDs, c.Length)
	a.positions = c.Positions.Device
	return d.findDocuments(a)
}

func (d *Device) documentSpans(op string, c kernel.DocumentSpans) error {
	a := newDocumentsArgs(c.IDs, c.Length)
	returnBytes := int(a.rows) * kernel.Int64.Size()
	work, err := d.workspace(returnBytes + 2*c.IDs.Len*kernel.Int32.Size())
	if err != nil {
		return err
	}
	a.spans, a.returns, a.starts = c.Spans.Device, work.Device, work.From(returnBytes).Device
	a.fault = d.faults.address()
	a.call = d.faults.expect(op, func(at, id int64) error {
		return kernel.DocumentError{ID: id, Row: int(at) / c.Length, Position: int(at) % c.Length}
	})
	if err := d.findDocuments(a); err != nil {
		return err
	}
	return launch(d, kernelOf("documents", "reportReturn", kernel.Float32), oneEach(1), a)
}
