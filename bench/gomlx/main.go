// Command gomlx times GoMLX's Go back end for bench: one JSON request a line in, one
// reply a line out. It is a module of its own so that users never download GoMLX.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime/debug"
	"time"

	"github.com/gomlx/gomlx/backends"
	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"
)

type workload struct {
	Op, Dtype string
	Shape     []int
	Axis      int
	Backward  bool
}

func main() {
	if err := serve(json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)); !errors.Is(err, io.EOF) {
		log.Fatal(err)
	}
}

func version() string {
	info, _ := debug.ReadBuildInfo()
	for _, module := range info.Deps {
		if module.Path == "github.com/gomlx/gomlx" {
			return "GoMLX " + module.Version
		}
	}
	return "GoMLX"
}

func serve(requests *json.Decoder, replies *json.Encoder) error {
	err := replies.Encode(struct{ Version string }{version() + " on its pure-Go back end, not XLA"})
	var current workload
	var step func()
	for err == nil {
		var request struct {
			Workload workload
			Seconds  float64
		}
		if err := requests.Decode(&request); err != nil {
			return err
		}
		if !reflect.DeepEqual(request.Workload, current) {
			current, step = request.Workload, prepare(request.Workload)
			debug.FreeOSMemory()
		}
		var samples []float64
		for begun := time.Now(); step != nil && (samples == nil || time.Since(begun).Seconds() < request.Seconds); {
			start := time.Now()
			step()
			samples = append(samples, time.Since(start).Seconds())
		}
		err = replies.Encode(map[string][]float64{"GoMLX in Go": samples})
	}
	return err
}

func normal(shape []int) *tensors.Tensor {
	size := 1
	for _, n := range shape {
		size *= n
	}
	values := make([]float32, size)
	for i := range values {
		values[i] = float32(rand.NormFloat64())
	}
	return tensors.FromFlatDataAndDimensions(values, shape...)
}

// prepare returns nil for what GoMLX cannot run.
func prepare(w workload) (step func()) {
	defer func() {
		if p := recover(); p != nil { // which is how GoMLX reports errors
			log.Printf("GoMLX cannot run %v: %.200s", w, fmt.Sprint(p))
			step = nil
		}
	}()
	r := recipeFor(w)
	if r.formula == nil || w.Dtype != "float32" {
		return nil
	}
	backend, err := simplego.New("")
	if err != nil {
		panic(err)
	}
	var args []any
	for _, shape := range r.variables {
		args = append(args, normal(shape))
	}
	for _, t := range r.fixed {
		args = append(args, t)
	}
	return stepper(backend, w, r, append(args, normal(r.result)))
}

// stepper takes the upstream gradient as the last argument. GoMLX differentiates only scalars.
func stepper(backend backends.Backend, w workload, r recipe, args []any) func() {
	exec := graph.MustNewExec(backend, func(in []*graph.Node) []*graph.Node {
		y := r.formula(in)
		if !w.Backward {
			return []*graph.Node{y}
		}
		return append(graph.Gradient(graph.ReduceAllSum(graph.Mul(y, in[len(in)-1])), in[:len(r.variables)]...), y)
	})
	step := func() {
		for _, t := range exec.MustExec(args...) {
			t.MustFinalizeAll()
		}
	}
	step()
	return step
}
