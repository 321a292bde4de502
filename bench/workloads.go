package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops/half"
)

// workload is one row of the table. The peers receive it as JSON.
type workload struct {
	Op       string `json:"op"`
	Dtype    string `json:"dtype"`
	Shape    []int  `json:"shape"`
	Axis     int    `json:"axis"`
	Backward bool   `json:"backward"`
	// The lengths and weight indices of ragged segments, so that both sides get the same.
	Lengths    []int   `json:"lengths"`
	Indices    []int   `json:"indices"`
	Documents  []int   `json:"documents"` // the lengths of those in a packed row
	Window     int     `json:"window"`    // how many keys a query sees, or 0 for all
	Ignored    int     `json:"ignored"`   // the percentage of a loss's labels
	Cap        float64 `json:"cap"`       // of attention's scores
	Dropout    float64 `json:"dropout"`   // of its probabilities
	Padding    []int   `json:"padding"`   // how many keys a mask hides at the start of each of its sequences
	backend    string
	compiled   bool // on the CPU, it runs on our own machine and not on the tape machine
	scratchMiB int  // or 0 for the default
}

var dtypes = map[string]tensor.Dtype{"float32": tensor.Float32, "float16": half.Float16, "bfloat16": half.BFloat16}

func forward(op, dtype string, shape ...int) workload {
	return workload{Op: op, Dtype: dtype, Shape: shape, Axis: -1}
}

func training(op, dtype string, shape ...int) workload {
	w := forward(op, dtype, shape...)
	w.Backward = true
	return w
}

// blockWorkloads are the small ops of a transformer, on some sequences of 1,024 tokens.
func blockWorkloads(dtype string, batch int) (all []workload) {
	for _, op := range []string{"rms-norm", "layer-norm", "gelu", "swiglu", "dropout"} {
		all = append(all, training(op, dtype, batch*1024, 1024))
	}
	return append(all, forward("add", dtype, batch*1024, 1024), training("rotary", dtype, batch, 16, 1024, 64),
		training("split-heads", dtype, batch, 1024, 1024), training("merge-heads", dtype, batch, 16, 1024, 64))
}

func cpuWorkloads() []workload {
	return append([]workload{
		training("softmax", "float32", 2, 8),
		training("softmax", "float32", 2, 8).onCompile(),
		training("softmax", "float32", 1024, 2048),
		training("softmax", "float32", 512, 50304),
		training("softmax", "float32", 16384, 128),
		training("softmax", "float32", 1, 1<<20),
		training("softmax", "bfloat16", 512, 50304),
		training("softmax", "float16", 512, 50304),
		training("softmax", "float32", 2048, 2048),
		training("softmax", "float32", 2048, 2048).along(0),
		training("causal", "float32", 32, 12, 128, 128),
		training("causal", "bfloat16", 32, 12, 128, 128),
		training("masked", "float32", 32, 12, 128, 128),
		training("log-softmax", "float32", 1024, 2048),
		training("log-sum-exp", "float32", 1024, 2048),
		training("cross-entropy", "float32", 1024, 50257),
		training("cross-entropy", "bfloat16", 1024, 50257),
		training("divergence", "float32", 512, 50257),
		training("cast", "float32", 2048, 2048),
		forward("linear", "float32", 1536, 1536, 1536),
		training("linear", "float32", 1536, 1536, 1536),
		training("blas", "float32", 1536, 1536, 1536),
		training("segments", "float32", 77, 99, 1024, 1024),
		training("segments", "float32", 199, 3, 1024, 1024),
		training("segments", "float32", 77, 10, 128, 128),
		training("segments", "float32", 77, 30, 512, 512).ragged(),
		training("linear-loss", "float32", 512, 256, 50257),
		training("linear-loss", "float32", 5120, 256, 50257),
		training("linear-loss", "float32", 5120, 256, 50257).ignoring(75),
		training("attention", "float32", 4, 8, 1024, 64),
		training("attention", "float32", 1, 8, 8192, 64).packed(),
	}, slices.Concat(productWorkloads(), lossWorkloads(), blockWorkloads("float32", 2))...)
}

// gpuWorkloads have inputs that do not fit the second-level cache.
func gpuWorkloads() (all []workload) {
	for _, w := range []workload{
		forward("softmax", "float32", 32768, 4096),
		forward("cross-entropy", "float32", 4096, 50257),
		forward("softmax", "bfloat16", 32768, 50304),
		forward("log-softmax", "bfloat16", 32768, 50304),
		forward("softmax", "bfloat16", 32768, 4096),
		forward("softmax", "bfloat16", 64, 1<<20),
		forward("cross-entropy", "bfloat16", 16384, 128256),
		forward("divergence", "bfloat16", 16384, 50304),
		forward("causal", "bfloat16", 64, 16, 1024, 1024),
		forward("segments", "float16", 77, 99, 4096, 4096),
		forward("segments", "float16", 199, 10, 1024, 1024),
		forward("segments", "float16", 199, 3, 4096, 4096),
		forward("segments", "float16", 8, 1024, 4096, 4096),
		forward("segments", "bfloat16", 77, 99, 4096, 4096).ragged(),
		forward("attention", "bfloat16", 16, 12, 1024, 64),
		forward("attention", "bfloat16", 4, 16, 4096, 128),
		forward("attention", "bfloat16", 1, 16, 16384, 128).packed(),
		forward("attention", "bfloat16", 1, 16, 16384, 128).within(1024),
	} {
		both := w
		both.Backward = true
		all = append(all, w, both)
	}
	short, long := training("attention", "bfloat16", 16, 12, 1024, 64), training("attention", "bfloat16", 4, 16, 4096, 128)
	all = append(all, long.capped(50), short.dropping(0.1), long.dropping(0.1), long.padded())
	grouped := forward("segments", "bfloat16", 77, 99, 4096, 4096).ragged()
	for _, grouped.Backward = range []bool{false, true} {
		grouped.Op = "grouped"
		all = append(all, grouped)
	}
	all = slices.Concat(all, gpuProductWorkloads(), gpuLossWorkloads())
	return append(append(all, training("segments", "float32", 77, 99, 1024, 1024), training("attention", "float32", 16, 12, 1024, 64)), blockWorkloads("bfloat16", 64)...)
}

// ragged deals the rows out unevenly, and draws each segment's matrix from as many as there are segments.
func (w workload) ragged() workload {
	r, count := rand.New(rand.NewPCG(1, 2)), w.Shape[0]
	w.Op, w.Lengths, w.Indices = "ragged", make([]int, count), nil
	for range count * w.Shape[1] {
		u := r.Float64()
		w.Lengths[int(u*u*u*float64(count))]++
	}
	for range count {
		w.Indices = append(w.Indices, r.IntN(count))
	}
	return w
}

// packed fills attention's row with documents of 256 to 768 tokens.
func (w workload) packed() workload {
	r := rand.New(rand.NewPCG(1, 2))
	w.Documents = nil
	for left := w.Shape[2]; left > 0; left -= w.Documents[len(w.Documents)-1] {
		w.Documents = append(w.Documents, min(256+r.IntN(513), left))
	}
	return w
}

// padded pads attention's sequences on the left: the first not at all, and the others by up to a half.
func (w workload) padded() workload {
	r := rand.New(rand.NewPCG(1, 2))
	w.Padding = make([]int, w.Shape[0])
	for i := 1; i < len(w.Padding); i++ {
		w.Padding[i] = r.IntN(w.Shape[2] / 2)
	}
	return w
}

func (w workload) capped(limit float64) workload {
	w.Cap = limit
	return w
}

func (w workload) dropping(rate float64) workload {
	w.Dropout = rate
	return w
}

func (w workload) within(window int) workload {
	w.Window = window
	return w
}

func (w workload) ignoring(percent int) workload {
	w.Ignored = percent
	return w
}

func (w workload) onCompile() workload {
	w.compiled = true
	return w
}

func (w workload) along(axis int) workload {
	w.Axis = axis
	return w
}

func (w workload) String() string {
	name := fmt.Sprintf("%s %s %s", w.Op, w.Dtype, strings.ReplaceAll(strings.Trim(fmt.Sprint(w.Shape), "[]"), " ", "×"))
	if w.Axis != -1 {
		name += fmt.Sprint(" axis ", w.Axis)
	}
	if w.backend != "" {
		name += " " + w.backend
	}
	if w.Documents != nil {
		name += fmt.Sprintf(" in %d documents", len(w.Documents))
	}
	if w.Window != 0 {
		name += fmt.Sprint(" in a window of ", w.Window)
	}
	if w.Cap != 0 {
		name += fmt.Sprint(" with a cap of ", w.Cap)
	}
	if w.Dropout != 0 {
		name += fmt.Sprint(" with a dropout of ", w.Dropout)
	}
	if w.Padding != nil {
		name += " with a padding mask"
	}
	if w.Ignored != 0 {
		name += fmt.Sprintf(" with %d%% ignored", w.Ignored)
	}
	if w.scratchMiB != 0 {
		name += fmt.Sprintf(" in %d MiB", w.scratchMiB)
	}
	if w.compiled {
		name += " on ops.Compile"
	}
	if !w.Backward {
		name += " forward"
	}
	return name
}
