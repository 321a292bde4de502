// Command moe trains a mixture of experts, and shows how the tokens spread over them.
//
// The points come from several clusters, each of which assigns classes by a rule
// of its own. No one small expert can learn all the rules, so the gate must learn to route.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/nn"
)

const (
	batchSize = 512
	hidden    = 16
)

type config struct {
	device               string
	experts, topK, steps int
	balance              float64
}

func main() {
	log.SetFlags(0)
	var c config
	flag.StringVar(&c.device, "device", "cpu", "cpu or cuda")
	flag.IntVar(&c.experts, "experts", 8, "number of experts")
	flag.IntVar(&c.topK, "k", 2, "experts for each point")
	flag.IntVar(&c.steps, "steps", 1000, "training steps")
	flag.Float64Var(&c.balance, "balance", 0.05, "weight of the load-balancing loss; try 0")
	flag.Parse()
	if _, err := run(c, os.Stdout); err != nil {
		log.Fatal("moe: ", err)
	}
}

// step is what one batch showed.
type step struct{ loss, balance, load gorgonia.Value }

// build makes the training graph, which fills s on every run.
func build(c config, params *nn.Params, points, labels *gorgonia.Node, s *step) error {
	moe, err := nn.NewMoE(params, "moe", width, hidden, c.experts, c.topK)
	if err != nil {
		return err
	}
	output, err := nn.NewLinear(params, "output", width, classes)
	if err != nil {
		return err
	}
	parts, err := moe.ForwardParts(points)
	if err != nil {
		return err
	}
	loss, err := nn.LinearCrossEntropyLoss{Output: output, Labels: labels}.Forward(parts.Output)
	if err != nil {
		return err
	}
	gorgonia.Read(loss, &s.loss)
	gorgonia.Read(parts.BalanceLoss, &s.balance)
	gorgonia.Read(parts.Load, &s.load)
	penalty := gorgonia.Must(gorgonia.HadamardProd(gorgonia.NewConstant(float32(c.balance)), parts.BalanceLoss))
	_, err = gorgonia.Grad(gorgonia.Must(gorgonia.Add(penalty, loss)), params.Nodes(points.Graph())...)
	return err
}

func run(c config, out io.Writer) (s step, err error) {
	if c.steps < 1 {
		return s, fmt.Errorf("-steps is %d; want a positive number", c.steps)
	}
	g, params := gorgonia.NewGraph(), nn.NewParams(tensor.Float32, 1)
	points := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(batchSize, width), gorgonia.WithName("points"))
	labels := gorgonia.NewVector(g, tensor.Int, gorgonia.WithShape(batchSize), gorgonia.WithName("labels"))
	if err := build(c, params, points, labels, &s); err != nil {
		return s, err
	}
	dev, err := device.Open(c.device, 0)
	if err != nil {
		return s, err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	vm, err := dev.Machine(g, params.Nodes(g))
	if err != nil {
		return s, err
	}
	say, data, solver := log.New(out, "", 0).Printf, newClusters(), nn.NewAdamW(0.01)
	say("%d experts, %d for each point, on %s", c.experts, c.topK, dev.Name())
	for i := 1; i <= c.steps; i++ {
		x, y := data.draw(batchSize)
		vm.Reset()
		if err := errors.Join(gorgonia.Let(points, x), gorgonia.Let(labels, y), vm.RunAll()); err != nil {
			return s, err
		}
		if err := solver.Step(gorgonia.NodesToValueGrads(params.Nodes(g))); err != nil {
			return s, err
		}
		if i == 1 || i*10/c.steps > (i-1)*10/c.steps {
			say("step %4d  loss %.3f  balance %.3f  load %3d", i, s.loss.Data(), s.balance.Data(), s.load.Data())
		}
	}
	for e, share := range s.shares() {
		say("expert %2d %5.1f%% %s", e, 100*share, strings.Repeat("█", int(100*share+0.5)))
	}
	return s, nil
}

// shares are the experts' parts of the load.
func (s step) shares() (shares []float64) {
	load, total := s.load.(*tensor.Dense).Int32s(), int32(0)
	for _, n := range load {
		total += n
	}
	for _, n := range load {
		shares = append(shares, float64(n)/float64(total))
	}
	return shares
}
