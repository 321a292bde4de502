package generate

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
)

// head draws a token from each of some rows of hidden states. A row that a step does not fill is computed in vain.
type head struct {
	*graph
	seeds, topK                      *input[int64]
	temperature, topP, minP, penalty *input[float64]
	history                          *input[int32]
	hidden                           kernel.Buffer // on the device
	width                            int
	sampled                          *nn.Node
	received                         kernel.Buffer // the host's copy of sampled
}

func (r *runner) newHead(rows int) (h *head, err error) {
	g := newGraph(r.device)
	h = &head{
		graph: g, width: r.model.Config().Width,
		seeds: newInput[int64](g, "seeds", rows), topK: newInput[int64](g, "top-k", rows),
		temperature: newInput[float64](g, "temperature", rows), penalty: newInput[float64](g, "penalty", rows),
		topP: newInput[float64](g, "top-p", rows), minP: newInput[float64](g, "min-p", rows),
		history: newInput[int32](g, "history", rows, min(r.context, r.cacheSize)),
	}
	spec := value.Spec{Dtype: r.computeType, Shape: []int{rows, h.width}}
	offset := g.reserve(spec)
	hidden := g.leaf("hidden", spec.Dtype, spec.Shape, func() kernel.Buffer {
		h.hidden = g.memory.From(offset).As(spec.Type())
		return h.hidden
	})
	// Logits of a half type would often tie.
	logits, err := nn.Sequential{nn.Cast{To: value.Compute(r.computeType)}, r.output}.Forward(hidden)
	if err != nil {
		return nil, err
	}
	// The op itself gives the ids and their log-probabilities in one vector, which takes one copy.
	h.sampled, err = adapter.ApplyOp(op.Sample{Temperature: true, TopK: true, TopP: true, MinP: true, Penalty: true, History: true},
		logits, h.seeds.node, h.temperature.node, h.topK.node, h.topP.node, h.minP.node, h.penalty.node, h.history.node)
	if err != nil {
		return nil, err
	}
	h.received = value.SpecOf(h.sampled).NewHost()
	return h, g.compile(h.sampled)
}

// start has the device draw a token for each share that finishes its sequence. hidden has a row for every token of the shares.
func (h *head) start(shares []share, hidden kernel.Buffer) error {
	clear(h.temperature.values)
	clear(h.penalty.values)
	var copies []kernel.Copy
	rows, read := 0, 0
	for i, part := range shares {
		read += part.count
		if !part.finishes() {
			continue
		}
		if i > 0 && shares[i-1].finishes() && part.count == 1 { // its row follows the last one
			last := &copies[len(copies)-1]
			last.Src.Len, last.Dst.Len = last.Src.Len+h.width, last.Dst.Len+h.width
		} else {
			copies = append(copies, kernel.Copy{Src: hidden.Slice((read-1)*h.width, h.width), Dst: h.hidden.Slice(rows*h.width, h.width)})
		}
		if err := h.setRow(rows, part.sequence); err != nil {
			return err
		}
		rows++
	}
	for _, c := range copies {
		if err := h.device.Run("taking the last hidden states", c); err != nil {
			return err
		}
	}
	if err := h.upload(0, h.history.offset); err != nil {
		return err
	}
	if err := h.Start(); err != nil {
		return err
	}
	return h.device.DownloadLater(h.received, h.BufferOf(h.sampled))
}

// setRow uploads the history at once, since a step needs little of it.
func (h *head) setRow(row int, s *sequence) error {
	h.seeds.values[row] = int64(s.random.Uint64())
	h.temperature.values[row], h.penalty.values[row] = s.Temperature, s.RepetitionPenalty
	h.topK.values[row], h.topP.values[row], h.minP.values[row] = int64(s.TopK), s.TopP, s.MinP
	if s.RepetitionPenalty == 0 || s.RepetitionPenalty == 1 {
		return nil
	}
	start := row * h.history.node.Shape()[1]
	for i, token := range s.tokens {
		h.history.values[start+i] = int32(token)
	}
	h.history.values[start+len(s.tokens)] = -1
	return h.upload(h.history.offsetOf(start), h.history.offsetOf(start+len(s.tokens)+1))
}

// appendDrawn gives the tokens of the first rows, once the device has finished.
func (h *head) appendDrawn(drawn []event, rows int) []event {
	logProbs, ids := op.SampledParts(h.received, len(h.seeds.values), h.hidden.Type.Compute())
	for row := range rows {
		drawn = append(drawn, event{token: int(ids.Index(row)), logProb: logProbs.Float(row)})
	}
	return drawn
}
