// Command migrate trains a classifier that is written in plain Gorgonia: as it is, and after fuse.Rewrite.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"time"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops/fuse"
)

const batch, features, hidden, classes = 128, 64, 128, 500

// classifier knows nothing of fusegrad.
type classifier struct {
	x, y, cost *gorgonia.Node
	weights    gorgonia.Nodes
}

func newClassifier(r *rand.Rand) (c classifier) {
	g, must := gorgonia.NewGraph(), gorgonia.Must
	matrix := func(name string, rows, columns int) *gorgonia.Node {
		return gorgonia.NodeFromAny(g, normal(r, 0.1, rows, columns), gorgonia.WithName(name))
	}
	c.x, c.y = matrix("x", batch, features), matrix("y", batch, classes)
	c.weights = gorgonia.Nodes{matrix("w1", features, hidden), matrix("w2", hidden, classes)}
	h := must(gorgonia.Tanh(must(gorgonia.Mul(c.x, c.weights[0]))))
	logs := must(gorgonia.Log(must(gorgonia.SoftMax(must(gorgonia.Mul(h, c.weights[1]))))))
	c.cost = must(gorgonia.Neg(must(gorgonia.Mean(must(gorgonia.Sum(must(gorgonia.HadamardProd(c.y, logs)), 1))))))
	return c
}

func normal(r *rand.Rand, deviation float64, shape ...int) *tensor.Dense {
	t := tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(shape...))
	for i := range t.Float32s() {
		t.Float32s()[i] = float32(deviation * r.NormFloat64())
	}
	return t
}

// draw binds a batch of points around the centres of their classes.
func (c classifier) draw(r *rand.Rand, centres []float32) error {
	x, y := normal(r, 1, batch, features), tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(batch, classes))
	for row := range batch {
		class := r.IntN(classes)
		y.Float32s()[row*classes+class] = 1
		for j, v := range centres[class*features:][:features] {
			x.Float32s()[row*features+j] += v
		}
	}
	if err := gorgonia.Let(c.x, x); err != nil {
		return err
	}
	return gorgonia.Let(c.y, y)
}

// train returns the last loss, and the cost's node.
func train(out io.Writer, steps int, rewrite bool) (loss float32, cost *gorgonia.Node, err error) {
	r := rand.New(rand.NewPCG(1, 2))
	c, centres := newClassifier(r), normal(r, 1, classes, features).Float32s()
	var value gorgonia.Value
	gorgonia.Read(c.cost, &value)

	if rewrite { // the first change
		outputs, report, err := fuse.Rewrite(c.cost)
		if err != nil {
			return 0, nil, err
		}
		c.cost = outputs[0]
		_, _ = fmt.Fprintln(out, report)
	}
	if _, err := gorgonia.Grad(c.cost, c.weights...); err != nil {
		return 0, nil, err
	}
	var vm gorgonia.VM
	if rewrite { // and the second
		vm = fuse.NewTapeMachine(c.cost.Graph(), gorgonia.BindDualValues(c.weights...))
	} else {
		vm = gorgonia.NewTapeMachine(c.cost.Graph(), gorgonia.BindDualValues(c.weights...))
	}

	solver := gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(0.5))
	var spent time.Duration
	for range steps {
		if err := c.draw(r, centres); err != nil {
			return 0, nil, err
		}
		start := time.Now()
		vm.Reset()
		if err := vm.RunAll(); err != nil {
			return 0, nil, err
		}
		if err := solver.Step(gorgonia.NodesToValueGrads(c.weights)); err != nil {
			return 0, nil, err
		}
		spent += time.Since(start)
	}
	loss = value.Data().(float32)
	_, _ = fmt.Fprintf(out, "loss %.4f after %d steps of %.2f ms\n", loss, steps, spent.Seconds()*1e3/float64(steps))
	return loss, c.cost, vm.Close()
}

func run(out io.Writer, steps int, picture string) (losses [2]float32, err error) {
	if steps < 1 {
		return losses, fmt.Errorf("-steps is %d; want 1 or more", steps)
	}
	var costs [2]*gorgonia.Node
	for i, title := range titles {
		_, _ = fmt.Fprintf(out, "== %s\n", title)
		if losses[i], costs[i], err = train(out, steps, i == 1); err != nil {
			return losses, err
		}
	}
	if picture == "" {
		return losses, nil
	}
	return losses, os.WriteFile(picture, []byte(drawing(costs)), 0o644)
}

var titles = [2]string{"as written", "rewritten"}

func main() {
	log.SetFlags(0)
	steps := flag.Int("steps", 200, "training steps")
	picture := flag.String("picture", "", "an SVG `file` to draw both graphs in")
	flag.Parse()
	if _, err := run(os.Stdout, *steps, *picture); err != nil {
		log.Fatal("migrate: ", err)
	}
}
