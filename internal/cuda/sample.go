package cuda

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func (d *Device) sample(op string, c kernel.Sample) error {
	var verdicts, penalised kernel.Buffer
	err := d.cutWorkspace(func(s *kernel.Scratch) {
		verdicts = s.Take(kernel.Uint8, c.Rows*int(unsafe.Sizeof(sampleVerdict{})))
		if c.Penalty.Present() {
			penalised = s.Take(c.LogProbs.Type, c.Rows*c.Classes)
		}
	})
	if err != nil {
		return err
	}
	floats := func(b kernel.Buffer) floatsArg { return floatsArg{data: b.Device, typ: int64(b.Type)} }
	a := sampleArgs{
		rows: int64(c.Rows), classes: int64(c.Classes), historyLength: int64(c.History.Len / c.Rows), logits: c.Logits.Device,
		seeds: indicesOf(c.Seeds), topK: indicesOf(c.TopK), history: indicesOf(c.History),
		temperature: floats(c.Temperature), topP: floats(c.TopP), minP: floats(c.MinP), penalty: floats(c.Penalty),
		verdicts: verdicts.Device, penalised: penalised.Device, ids: c.IDs.Device, logProbs: c.LogProbs.Device,
		fault: d.faults.address(), call: d.faults.expect(op, func(where, value int64) error { return sampleError(c.Classes, where, value) }),
	}
	if err := launchOverlapping(d, kernelOf("sample", "sample", c.Logits.Type), grid{blocks: c.Rows, threads: sampleThreads}, a); err != nil {
		return err
	}
	return launchOverlapping(d, kernelOf("sample", "reportVerdicts", c.Logits.Type), grid{blocks: 1, threads: defaultThreads}, a)
}

// sampleError describes what reportVerdicts has found.
func sampleError(classes int, where, value int64) error {
	row, number := int(where/sampleFields), math.Float64frombits(uint64(value))
	if where%sampleFields == historyField {
		return kernel.IndexError{Noun: "History's id", Value: value, Row: row, Choices: classes}
	}
	settings := [...]kernel.SampleSettings{
		penaltyField: {Penalty: number}, temperatureField: {Temperature: number}, topKField: {TopK: value}, topPField: {TopP: number}, minPField: {MinP: number},
	}
	return fmt.Errorf("in row %d, %w", row, settings[where%sampleFields].Check())
}
