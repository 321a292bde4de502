package generate

import (
	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

// head draws a token from each of some rows of hidden states. A row that a step does not fill is computed in vain.
type head struct {
	hidden                           kernel.Buffer
	width                            int
	seeds, topK, history             input[int]
	temperature, topP, minP, penalty input[float64]
	sampled                          ops.Sampled
	vm                               *machine.Machine
}

func (r *runner) newHead(rows int) (h *head, err error) {
	g := gorgonia.NewGraph()
	h = &head{
		width: r.model.Config().Width,
		seeds: newInput[int](g, "seeds", rows), topK: newInput[int](g, "top-k", rows),
		history:     newInput[int](g, "history", rows, min(r.context, r.cacheSize)),
		temperature: newInput[float64](g, "temperature", rows), penalty: newInput[float64](g, "penalty", rows),
		topP: newInput[float64](g, "top-p", rows), minP: newInput[float64](g, "min-p", rows),
	}
	spec := value.Spec{Dtype: r.computeType, Shape: []int{rows, h.width}}
	h.hidden = spec.NewHost()
	logits, err := r.output.Forward(leaf(g, "hidden", spec.Dense(h.hidden)))
	if err != nil {
		return nil, err
	}
	h.sampled, err = ops.Sample(logits, h.seeds.node, ops.Sampling{
		RepetitionPenalty: h.penalty.node, History: h.history.node,
		Temperature: h.temperature.node, TopK: h.topK.node, TopP: h.topP.node, MinP: h.minP.node,
	})
	if err != nil {
		return nil, err
	}
	h.vm, err = compile(g)
	return h, err
}

// run appends a token for each share that finishes its sequence. hidden has a row for every token of the shares.
func (h *head) run(drawn []event, shares []share, hidden kernel.Buffer) ([]event, error) {
	clear(h.temperature.values)
	clear(h.penalty.values)
	rows, read := 0, 0
	for _, part := range shares {
		read += part.count
		if part.finishes() {
			h.setRow(rows, part.sequence, hidden.Slice((read-1)*h.width, h.width))
			rows++
		}
	}
	if err := h.vm.RunAll(); err != nil {
		return nil, err
	}
	ids, logProbs := elementsOf(h.sampled.IDs), elementsOf(h.sampled.LogProbs)
	for row := range rows {
		drawn = append(drawn, event{token: int(ids.Index(row)), logProb: logProbs.Float(row)})
	}
	return drawn, nil
}

func (h *head) setRow(row int, s *sequence, hidden kernel.Buffer) {
	copy(kernel.Elements[byte](h.hidden.From(row*h.width)), kernel.Elements[byte](hidden))
	h.seeds.values[row] = int(s.random.Uint64())
	h.temperature.values[row], h.penalty.values[row] = s.Temperature, s.RepetitionPenalty
	h.topK.values[row], h.topP.values[row], h.minP.values[row] = s.TopK, s.TopP, s.MinP
	if s.RepetitionPenalty != 0 {
		history := h.history.values[row*h.history.node.Shape()[1]:]
		copy(history, s.tokens)
		history[len(s.tokens)] = -1
	}
}
