package cpu

import (
	"math/rand/v2"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// operands makes random buffers for a call, and remembers them.
type operands struct {
	kernel.Type
	rows, width int
	random      *rand.Rand
	buffers     []kernel.Buffer
}

func (o *operands) buffer(t kernel.Type, n int) kernel.Buffer {
	b := kernel.NewHost(t, n)
	o.buffers = append(o.buffers, b)
	return b
}

// floats are in [1/4, 5/4), where every kernel is defined. They repeat with a period that divides no size.
func (o *operands) floats(t kernel.Type, n int) kernel.Buffer {
	const period = 1009
	b := o.buffer(t, n)
	for i := range min(n, period) {
		b.SetFloat(i, 0.25+o.random.Float64())
	}
	bytes := kernel.Elements[byte](b)
	for done := period * t.Size(); done < len(bytes); done *= 2 {
		copy(bytes[done:], bytes[:done])
	}
	return b
}

func (o *operands) tensor(n int) kernel.Buffer { return o.floats(o.Type, n) }
func (o *operands) matrix() kernel.Buffer      { return o.tensor(o.rows * o.width) }
func (o *operands) wide(n int) kernel.Buffer   { return o.floats(o.Compute(), n) }
func (o *operands) perRow() kernel.Buffer      { return o.wide(o.rows) }

// ids are distinct as far as there are choices.
func (o *operands) ids(n, choices int) kernel.Buffer {
	b, order := o.buffer(kernel.Int32, n), o.random.Perm(choices)
	for i := range n {
		kernel.Elements[int32](b)[i] = int32(order[i%choices])
	}
	return b
}

func (o *operands) lines(p kernel.Plan) kernel.Lines {
	return kernel.Lines{Outer: o.rows, Length: o.width, Inner: 1, Planning: kernel.Planning{Force: p}}
}

func (o *operands) columns() kernel.Lines {
	return kernel.Lines{Outer: 1, Length: o.rows, Inner: o.width}
}

// oneRow is long enough to be split among workers, if there are several.
func (o *operands) oneRow(p kernel.Plan) kernel.Lines {
	return kernel.Lines{Outer: 1, Length: o.rows * o.width, Inner: 1, Planning: kernel.Planning{Force: p}}
}

func (o *operands) softMax(lines kernel.Lines) kernel.Call {
	return kernel.SoftMax{Lines: lines, Scale: 1, X: o.matrix(), Y: o.matrix()}
}

func (o *operands) loss(p kernel.Plan) kernel.CrossEntropy {
	params := kernel.LossParams{Rows: o.rows, Classes: o.width, Scale: 1, Smoothing: 0.1, Ignore: 1, Planning: kernel.Planning{Force: p}}
	inputs := kernel.LossInputs{Logits: o.matrix(), Labels: o.ids(o.rows, o.width)}
	return kernel.CrossEntropy{LossParams: params, LossInputs: inputs, State: o.wide(params.StateLen()), Upstream: 1, DX: o.matrix()}
}

func (o *operands) lossGrad(p kernel.Plan) kernel.Call {
	c := o.loss(p)
	return kernel.Sequence{c, kernel.CrossEntropyGrad{LossParams: c.LossParams, LossInputs: c.LossInputs, State: c.State, Upstream: o.wide(1), DX: c.DX}}
}

func (o *operands) adamW(n int) kernel.AdamW {
	return kernel.AdamW{Beta1: 0.9, Beta2: 0.99, GradScale: 1, Decay: 1, StepSize: 0.1, RootScale: 1, Epsilon: 1e-8, W: o.wide(n), G: o.wide(n), M: o.wide(n), V: o.wide(n)}
}

// formula is x·scale + bias, with one scale and a row of biases.
func (o *operands) formula() kernel.Map {
	terms := []kernel.Term{
		{Kind: kernel.InputTerm}, {Kind: kernel.InputTerm, Func: 1}, {Kind: kernel.InputTerm, Func: 2},
		{Kind: kernel.BinaryTerm, Func: int(kernel.Mul), Args: [3]int{0, 1}},
		{Kind: kernel.BinaryTerm, Func: int(kernel.Add), Args: [3]int{3, 2}},
	}
	shape := []int{o.rows, o.width}
	return kernel.Map{
		Formula: kernel.Formula{Terms: terms, Results: []int{4}},
		Layouts: []kernel.Layout{{}, {Shape: shape, Strides: []int{0, 0}}, {Shape: shape, Strides: []int{0, 1}}},
		In:      []kernel.Buffer{o.matrix(), o.tensor(1), o.tensor(o.width)}, Out: []kernel.Buffer{o.matrix()},
	}
}

// attention is both passes, over two heads.
func (o *operands) attention(masked bool) kernel.Call {
	heads := func() kernel.Buffer { return o.tensor(2 * o.rows * productDepth) }
	var c kernel.Attention
	c.Batch, c.Heads, c.KeyHeads, c.Queries, c.Keys, c.Dim, c.Scale = 1, 2, 2, o.rows, o.rows, productDepth, 1
	c.Q, c.K, c.V, c.Out, c.Saved = heads(), heads(), heads(), heads(), o.wide(4*o.rows)
	if masked {
		c.Masks.Add = kernel.Mask{Buffer: o.tensor(o.rows), Broadcast: kernel.Broadcast{Step: 1}}
	}
	return kernel.Sequence{c, kernel.AttentionGrad{Attention: c, DOut: heads(), DQ: heads(), DK: heads(), DV: heads()}}
}

// fullAttention has every option.
func (o *operands) fullAttention() kernel.Call {
	c := o.attention(true).(kernel.Sequence)[1].(kernel.AttentionGrad)
	spans := kernel.DocumentSpans{Length: o.rows, IDs: o.buffer(kernel.Int32, o.rows), Spans: o.buffer(kernel.Int32, 2*o.rows)}
	m := &c.Masks
	m.Cap, m.Window, m.Documents = 2, kernel.Window{Queries: o.rows, Diagonal: -o.rows / 2}, kernel.Documents{Spans: spans.Spans, Rows: 2 * o.rows}
	m.Bias, m.Sinks.Buffer = m.Add, o.tensor(2)
	c.Dropout, c.Saved = kernel.Dropout{Rate: 0.5, Seed: o.ids(1, 9)}, o.wide(6*o.rows)
	c.DBias, c.DSinks = o.tensor(o.rows), o.tensor(2)
	return kernel.Sequence{spans, c.Attention, c}
}

// segments has three matrices, of which the middle one has no rows.
func (o *operands) segments() kernel.Segments {
	lengths, first := o.buffer(kernel.Int32, 3), o.random.IntN(o.rows)
	copy(kernel.Elements[int32](lengths), []int32{int32(first), 0, int32(o.rows - first)})
	return kernel.Segments{Rows: o.rows, Weights: 3, Bounds: lengths}
}

// experts is both passes, with two of three for each row.
func (o *operands) experts() kernel.Call {
	const experts, topK = 3, 2
	pairs := func() kernel.Buffer { return o.buffer(kernel.Int32, topK*o.rows) }
	r := kernel.Route{Tokens: o.rows, Experts: experts, K: topK, Scores: o.wide(o.rows * experts)}
	r.Expert, r.Choice, r.Slot, r.Token, r.Load = pairs(), pairs(), pairs(), pairs(), o.buffer(kernel.Int32, experts)
	stack := func(matrices int) kernel.Buffer { return o.tensor(matrices * experts * productDepth * o.width) }
	c := kernel.GatedExperts{
		Tokens: o.rows, Width: o.width, Hidden: productDepth, X: o.matrix(), Y: o.matrix(), GateUp: stack(2), Down: stack(1),
		Weights: o.wide(topK * o.rows), Slot: r.Slot, Token: r.Token, Load: r.Load, Saved: o.tensor(topK * o.rows * 2 * productDepth),
	}
	padding := o.buffer(kernel.Uint8, o.rows)
	return kernel.Sequence{
		r, c, kernel.GatedExpertsGrad{GatedExperts: c, DY: o.matrix(), DX: o.matrix(), DGateUp: stack(2), DDown: stack(1), DWeights: o.wide(topK * o.rows)},
		kernel.ExpertLoad{Expert: r.Expert, Padding: padding, Load: r.Load}, kernel.MeanWeights{Padding: padding, Y: o.perRow()},
	}
}

const productDepth = 12 // of the products

// calls has every kind of call, and every way through each that starts loops of its own.
var calls = map[string]func(o *operands) kernel.Call{
	"Copy": func(o *operands) kernel.Call { return kernel.Copy{Src: o.matrix(), Dst: o.matrix()} },
	"StridedCopy": func(o *operands) kernel.Call {
		return kernel.StridedCopy{
			Shape: []int{1, 1, 1, 1, 1, o.rows, o.width}, SrcStrides: []int{0, 0, 0, 0, 0, 1, o.rows}, DstStrides: []int{0, 0, 0, 0, 0, o.width, 1},
			Src: o.matrix(), Dst: o.matrix(),
		}
	},
	"Cast": func(o *operands) kernel.Call {
		return kernel.Cast{Src: o.matrix(), Dst: o.floats(kernel.Float16, o.rows*o.width)}
	},
	"Fill": func(o *operands) kernel.Call { return kernel.Fill{Value: 3, Dst: o.matrix()} },
	"Gather": func(o *operands) kernel.Call {
		return kernel.Gather{Width: o.width, Table: o.matrix(), IDs: o.ids(o.rows, o.rows), Y: o.matrix()}
	},
	"Scatter": func(o *operands) kernel.Call {
		return kernel.Scatter{Width: o.width, Table: o.matrix(), IDs: o.ids(o.rows, o.rows), Y: o.matrix()}
	},
	"GatherGrad": func(o *operands) kernel.Call {
		return kernel.GatherGrad{Width: o.width, IDs: o.ids(o.rows, o.rows-1), DY: o.matrix(), DTable: o.matrix()}
	},
	"SoftMax":         func(o *operands) kernel.Call { return o.softMax(o.lines(kernel.Auto)) },
	"SoftMax/across":  func(o *operands) kernel.Call { return o.softMax(o.lines(kernel.Across)) },
	"SoftMax/onePass": func(o *operands) kernel.Call { return o.softMax(o.lines(kernel.OnePass)) },
	"SoftMax/columns": func(o *operands) kernel.Call { return o.softMax(o.columns()) },
	"SoftMax/oneRow":  func(o *operands) kernel.Call { return o.softMax(o.oneRow(kernel.Auto)) },
	"SoftMax/online":  func(o *operands) kernel.Call { return o.softMax(o.oneRow(kernel.Online)) },
	"SoftMax/splitOnline": func(o *operands) kernel.Call {
		const n = onlineBytes / 4
		return kernel.SoftMax{Lines: kernel.Lines{Outer: 1, Length: n, Inner: 1}, Scale: 1, X: o.tensor(n), Y: o.tensor(n)}
	},
	"SoftMaxGrad": func(o *operands) kernel.Call {
		return kernel.SoftMaxGrad{Lines: o.lines(kernel.Auto), Scale: 1, Y: o.matrix(), DY: o.matrix(), DX: o.matrix()}
	},
	"SparseMax": func(o *operands) kernel.Call {
		return kernel.SparseMax{Lines: o.lines(kernel.Auto), X: o.matrix(), Y: o.matrix()}
	},
	"SparseMaxGrad": func(o *operands) kernel.Call {
		return kernel.SparseMaxGrad{Lines: o.lines(kernel.Auto), Y: o.matrix(), DY: o.matrix(), DX: o.matrix()}
	},
	"MaskedSoftMax": func(o *operands) kernel.Call {
		rows, _ := kernel.NewBroadcast([]int{1, o.width}, []int{o.rows, o.width})
		masks := kernel.Masks{Bounds: kernel.Bounds{Causal: kernel.Causal{Queries: o.rows}}, Add: kernel.Mask{Buffer: o.tensor(o.width), Broadcast: rows}}
		return kernel.MaskedSoftMax{Lines: o.lines(kernel.Auto), Masks: masks, Scale: 1, X: o.matrix(), Y: o.matrix()}
	},
	"MaskedSoftMaxGrad": func(o *operands) kernel.Call {
		return kernel.MaskedSoftMaxGrad{Lines: o.lines(kernel.Auto), Bounds: kernel.Bounds{Causal: kernel.Causal{Queries: o.rows}}, Scale: 1, Y: o.matrix(), DY: o.matrix(), DX: o.matrix()}
	},
	"Rebase": func(o *operands) kernel.Call {
		return kernel.Rebase{Gain: 1, From: o.perRow(), To: o.perRow(), Sum: o.perRow()}
	},
	"Stats": func(o *operands) kernel.Call {
		return kernel.Stats{Lines: o.lines(kernel.Auto), X: o.matrix(), Max: o.perRow(), Sum: o.perRow()}
	},
	"StatsGrad": func(o *operands) kernel.Call {
		return kernel.StatsGrad{Lines: o.lines(kernel.Auto), X: o.matrix(), Max: o.perRow(), Sum: o.perRow(), DMax: o.perRow(), DSum: o.perRow(), DX: o.matrix()}
	},
	"LogSumExp": func(o *operands) kernel.Call {
		return kernel.LogSumExp{Lines: o.lines(kernel.Auto), X: o.matrix(), Y: o.perRow(), Max: o.perRow(), Sum: o.perRow()}
	},
	"LogSumExpGrad": func(o *operands) kernel.Call {
		return kernel.LogSumExpGrad{Lines: o.lines(kernel.Auto), X: o.matrix(), Max: o.perRow(), Sum: o.perRow(), DY: o.perRow(), DX: o.matrix()}
	},
	"CrossEntropy/short":  func(o *operands) kernel.Call { return o.lossGrad(kernel.Auto) },
	"CrossEntropy/long":   func(o *operands) kernel.Call { return o.lossGrad(kernel.ThreePass) },
	"CrossEntropy/online": func(o *operands) kernel.Call { return o.lossGrad(kernel.Online) },
	"CrossEntropy/split":  func(o *operands) kernel.Call { return o.lossGrad(kernel.Split) },
	"Divergence": func(o *operands) kernel.Call {
		return kernel.Divergence{Lines: o.lines(kernel.Auto), Scale: 1, Factor: 1, Student: o.matrix(), Teacher: o.matrix(), Loss: o.perRow(), Grad: o.matrix()}
	},
	"Divergence/mixture": func(o *operands) kernel.Call {
		room, loss := o.buffer(o.Compute(), kernel.DivergenceStatsLen(o.rows)), o.perRow()
		return kernel.Sequence{
			kernel.Divergence{
				Lines: o.lines(kernel.Split), Scale: 1, Beta: 0.5, Factor: 1, Student: o.matrix(), Teacher: o.matrix(),
				Loss: loss, Grad: o.matrix(), TeacherGrad: o.matrix(), Stats: kernel.DivergenceStatsIn(room),
			},
			kernel.DivergenceShards{Scale: 1, Beta: 0.5, Room: room, Loss: loss},
		}
	},
	"Predictions": func(o *operands) kernel.Call {
		c, class := o.loss(kernel.Auto), o.perRow()
		return kernel.Sequence{
			kernel.Predictions{LossParams: c.LossParams, LossInputs: c.LossInputs, Class: class, Entropy: o.perRow()},
			kernel.PredictedClasses{Class: class, Indices: o.buffer(kernel.Int32, o.rows)},
		}
	},
	"Reduce": func(o *operands) kernel.Call {
		return kernel.Reduce{Lines: o.columns(), X: o.matrix(), Y: o.tensor(o.width)}
	},
	"Reduce/max": func(o *operands) kernel.Call {
		return kernel.Reduce{Lines: o.oneRow(kernel.Auto), Max: true, X: o.matrix(), Y: o.tensor(1)}
	},
	"Rotate": func(o *operands) kernel.Call {
		return kernel.Rotate{Pairing: kernel.Pairing{Width: o.width}, X: o.matrix(), Cosines: o.wide(o.rows * o.width), Sines: o.wide(o.rows * o.width), Y: o.matrix()}
	},
	"Dropout": func(o *operands) kernel.Call {
		return kernel.Dropout{Rate: 0.5, Seed: o.ids(1, 1000), X: o.matrix(), Y: o.matrix()}
	},
	"Axpby": func(o *operands) kernel.Call {
		return kernel.Axpby{A: 2, B: 3, X: o.matrix(), Y: o.matrix(), Out: o.matrix()}
	},
	"Rescale": func(o *operands) kernel.Call {
		return kernel.Rescale{Factor: -1, X: o.matrix(), NonFinite: o.buffer(kernel.Int32, 1)}
	},
	"SumSquares": func(o *operands) kernel.Call {
		total := kernel.Elements[float64](o.buffer(kernel.Float64, 1))
		return kernel.SumSquares{X: []kernel.Buffer{o.tensor(1), o.matrix()}, Total: &total[0]}
	},
	"AdamW": func(o *operands) kernel.Call { return o.adamW(o.rows * o.width) },
	"AdamWStep": func(o *operands) kernel.Call {
		tensors := []kernel.AdamWTensor{{AdamW: o.adamW(o.rows * o.width)}, {AdamW: o.adamW(o.rows)}, {AdamW: o.adamW(o.width)}}
		if o.IsHalf() {
			tensors[0].Half = o.matrix()
		}
		return &kernel.AdamWStep{Tensors: tensors, ClipNorm: 1, Length: o.buffer(kernel.Float64, 1)}
	},
	"Route": func(o *operands) kernel.Call {
		pairs := func() kernel.Buffer { return o.buffer(kernel.Int32, 2*o.rows) }
		return kernel.Route{
			Tokens: o.rows, Experts: o.width, K: 2, Scores: o.wide(o.rows * o.width),
			Expert: pairs(), Choice: pairs(), Slot: pairs(), Token: pairs(), Load: o.buffer(kernel.Int32, o.width),
		}
	},
	"CachedAttention": func(o *operands) kernel.Call {
		const pages = 9 // the scattered positions of 270 tokens reach a second span
		heads := func(n int) kernel.Buffer { return o.tensor(n * o.rows * productDepth) }
		return kernel.CachedAttention{
			Batch: 1, Length: o.rows, Heads: 4, KeyHeads: 2, Dim: productDepth, Scale: 1, PagesEach: pages, Positions: o.ids(o.rows, o.width),
			Q: heads(4), K: heads(2), V: heads(2), Out: heads(4), Cache: o.tensor(pages * 2 * 2 * kernel.PageSize * productDepth),
		}
	},
	"Sample": func(o *operands) kernel.Call {
		return kernel.Sample{
			Rows: o.rows, Classes: o.width, Logits: o.matrix(), Seeds: o.ids(o.rows, o.rows), TopK: o.ids(o.rows, o.width),
			Penalty: o.perRow(), History: o.ids(o.rows, o.width), IDs: o.buffer(kernel.Int32, o.rows), LogProbs: o.perRow(),
		}
	},
	"Map":            func(o *operands) kernel.Call { return o.formula() },
	"Map/inSequence": func(o *operands) kernel.Call { return kernel.Sequence{o.formula(), o.formula()} },
	"MatMul": func(o *operands) kernel.Call {
		return kernel.MatMul{Batch: 1, M: o.rows, N: o.width, K: productDepth, A: o.tensor(o.rows * productDepth), B: o.tensor(productDepth * o.width), Bias: o.tensor(o.width), C: o.matrix()}
	},
	"MatMul/streamed": func(o *operands) kernel.Call {
		return kernel.MatMul{Batch: 1, M: 2, N: o.rows, K: o.width, TransB: true, A: o.tensor(2 * o.width), B: o.matrix(), C: o.tensor(2 * o.rows)}
	},
	"Norm": func(o *operands) kernel.Call {
		c := kernel.Norm{Width: o.width, Centred: true, Epsilon: 1e-5, X: o.matrix(), Gain: o.wide(o.width), Bias: o.wide(o.width), Y: o.matrix()}
		return kernel.Sequence{c, kernel.NormGrad{Norm: c, DY: o.matrix(), DX: o.matrix(), DGain: o.wide(o.width), DBias: o.wide(o.width)}}
	},
	"Attention":        func(o *operands) kernel.Call { return o.attention(false) },
	"Attention/full":   (*operands).fullAttention,
	"Attention/masked": func(o *operands) kernel.Call { return o.attention(true) },
	"GatedExperts":     func(o *operands) kernel.Call { return o.experts() },
	"SegmentMatMul": func(o *operands) kernel.Call {
		return kernel.SegmentMatMul{Segments: o.segments(), K: productDepth, N: o.width, X: o.tensor(o.rows * productDepth), W: o.tensor(3 * productDepth * o.width), Y: o.matrix()}
	},
	"SegmentWeightGrad": func(o *operands) kernel.Call {
		return kernel.SegmentWeightGrad{Segments: o.segments(), K: productDepth, N: o.width, A: o.tensor(o.rows * productDepth), B: o.matrix(), DW: o.tensor(3 * productDepth * o.width)}
	},
}
