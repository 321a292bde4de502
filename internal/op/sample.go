package op

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Sample draws an id from each row of logits. Its operands are the logits, the seeds, and those of the
// settings that it names, in their order here. It gives one vector, which [SampledPart] takes apart.
type Sample struct{ Temperature, TopK, TopP, MinP, Penalty, History bool }

func (Sample) Name() string { return "ops.Sample" }

func (o Sample) Define(in adapter.Operands) (adapter.Def, error) {
	logits, err := in.Float(0, "logits")
	if err != nil {
		return adapter.Def{}, err
	}
	last := len(logits.Shape) - 1
	if last < 1 || logits.Shape[last] > math.MaxInt32 {
		return adapter.Def{}, fmt.Errorf("%s; want [rows ... classes], with at most %d classes", describe(logits), math.MaxInt32)
	}
	if o.Penalty != o.History {
		return adapter.Def{}, errors.New("RepetitionPenalty and History go together; only one is given")
	}
	rowShape := logits.Shape[:last]
	if err := o.checkSettings(in, rowShape); err != nil {
		return adapter.Def{}, err
	}
	rows, wide := kernel.Product(rowShape), value.TypeOf(logits.Wide())
	return adapter.Def{
		Dtype: tensor.Int32, Shape: tensor.Shape{rows*wordsOf(wide) + rows},
		Forward: func(a adapter.Args) kernel.Call {
			c := kernel.Sample{Rows: rows, Classes: logits.Shape[last], Logits: a.In[0], Seeds: a.In[1]}
			c.LogProbs, c.IDs = SampledParts(a.Out, rows, wide)
			rest := a.In[2:]
			for _, s := range o.settings(&c) {
				*s.buffer, rest = rest[0], rest[1:]
			}
			return c
		},
	}, nil
}

func wordsOf(t kernel.Type) int { return t.Size() / kernel.Int32.Size() }

// SampledParts takes the result of a [Sample] apart. The log-probabilities, of some type, come first so that they are aligned.
func SampledParts(pack kernel.Buffer, rows int, wide kernel.Type) (logProbs, ids kernel.Buffer) {
	return pack.Slice(0, pack.Len-rows).As(wide), pack.From(pack.Len - rows)
}

type sampleSetting struct {
	name           string
	given, integer bool
	buffer         *kernel.Buffer
}

// settings lists those that are given, with their places in a call.
func (o Sample) settings(c *kernel.Sample) []sampleSetting {
	return slices.DeleteFunc([]sampleSetting{
		{"Temperature", o.Temperature, false, &c.Temperature},
		{"TopK", o.TopK, true, &c.TopK},
		{"TopP", o.TopP, false, &c.TopP},
		{"MinP", o.MinP, false, &c.MinP},
		{"RepetitionPenalty", o.Penalty, false, &c.Penalty},
		{"History", o.History, true, &c.History},
	}, func(s sampleSetting) bool { return !s.given })
}

func (o Sample) checkSettings(in adapter.Operands, rowShape []int) error {
	var c kernel.Sample
	for i, s := range append([]sampleSetting{{name: "seeds", integer: true}}, o.settings(&c)...) {
		operand, err := in.Float(1+i, s.name)
		if s.integer {
			operand, err = indices(in, 1+i, s.name)
		}
		if err != nil {
			return err
		}
		want := rowShape
		if s.buffer == &c.History && len(operand.Shape) > 0 {
			want = append(slices.Clone(rowShape), operand.Shape[len(operand.Shape)-1])
		}
		if err := operand.Expect(operand.Dtype, want); err != nil {
			return err
		}
	}
	return nil
}

// SampledPart is the ids in the result of a [Sample], or their log-probabilities.
type SampledPart struct {
	LogProbs bool
	Shape    []int
}

func (SampledPart) Name() string { return Sample{}.Name() }

func (o SampledPart) Define(in adapter.Operands) (adapter.Def, error) {
	pack, err := indices(in, 0, "the result")
	if err != nil {
		return adapter.Def{}, err
	}
	rows, dt := kernel.Product(o.Shape), tensor.Int32
	if o.LogProbs {
		dt = tensor.Float32
		if pack.Shape[0] > 2*rows {
			dt = tensor.Float64
		}
	}
	return adapter.Def{Dtype: dt, Shape: o.Shape, Forward: func(a adapter.Args) kernel.Call {
		logProbs, ids := SampledParts(a.In[0], rows, a.Out.Type)
		if o.LogProbs {
			return kernel.Copy{Src: logProbs, Dst: a.Out}
		}
		return kernel.Copy{Src: ids, Dst: a.Out}
	}}, nil
}
