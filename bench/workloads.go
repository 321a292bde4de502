package main

import (
	"fmt"
	"strings"

	"gorgonia.org/tensor"
)

// workload is one row of the table. peer.py receives it as JSON.
type workload struct {
	Op       string `json:"op"`
	Dtype    string `json:"dtype"`
	Shape    []int  `json:"shape"`
	Axis     int    `json:"axis"`
	Backward bool   `json:"backward"`
}

var dtypes = map[string]tensor.Dtype{"float32": tensor.Float32, "float64": tensor.Float64}

func forward(op, dtype string, shape ...int) workload {
	return workload{Op: op, Dtype: dtype, Shape: shape, Axis: -1}
}

func training(op, dtype string, shape ...int) workload {
	w := forward(op, dtype, shape...)
	w.Backward = true
	return w
}

func cpuWorkloads() []workload {
	return []workload{
		training("softmax", "float32", 1024, 2048),
		training("softmax", "float32", 512, 50304),
		training("softmax", "float32", 16384, 128),
		training("softmax", "float32", 1, 1<<20),
		training("log-softmax", "float32", 1024, 2048),
		training("log-sum-exp", "float32", 1024, 2048),
		training("cross-entropy", "float32", 1024, 50257),
		forward("linear", "float32", 1536, 1536, 1536),
		training("linear", "float32", 1536, 1536, 1536),
	}
}

func gpuWorkloads() []workload {
	return []workload{
		forward("softmax", "float32", 32768, 4096),
		training("softmax", "float32", 32768, 4096),
		training("cross-entropy", "float32", 4096, 50257),
	}
}

func (w workload) String() string {
	name := fmt.Sprintf("%s %s %s", w.Op, w.Dtype, strings.ReplaceAll(strings.Trim(fmt.Sprint(w.Shape), "[]"), " ", "×"))
	if w.Axis != -1 {
		name += fmt.Sprint(" axis ", w.Axis)
	}
	if !w.Backward {
		name += " forward"
	}
	return name
}

// traffic is the fewest bytes that the workload can move, or 0 if arithmetic bounds it.
func (w workload) traffic() float64 {
	r := recipes[w.Op]
	passes := r.forwardPasses
	if w.Backward {
		passes = r.trainingPasses
	}
	return passes * float64(tensor.Shape(w.Shape).TotalSize()) * float64(dtypes[w.Dtype].Size())
}
