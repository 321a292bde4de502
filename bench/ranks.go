package main

import (
	"errors"
	"fmt"
	"io"
	"time"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// shardedCase is a workload, and the same on a mesh of one axis.
type shardedCase struct {
	workload
	spec    dist.Spec
	whole   []int // the shape that spec cuts, if it is not the workload's
	sharded func(g *graph, p dist.Partition) (*node, error)
}

const meshAxis = "ranks"

func shardedSoftMax(g *graph, p dist.Partition) (*node, error) {
	y, err := p.ScaledSoftMax(g.variable("x", p.Shape()...), scoreScale, ops.WithCausal())
	if err != nil {
		return nil, err
	}
	return p.Mean(y)
}

func shardedCases() []shardedCase {
	labels := func(g *graph) *node { return g.input("labels", tensor.New(tensor.WithBacking(g.labels()))) }
	return []shardedCase{
		{training("causal, mean", "bfloat16", 32, 12, 128, 128), dist.Spec{meshAxis}, nil, shardedSoftMax},
		{training("causal, mean", "float32", 32, 12, 128, 128), dist.Spec{meshAxis}, nil, shardedSoftMax},
		{training("causal, mean", "bfloat16", 32, 12, 128, 128), dist.Spec{"", "", "", meshAxis}, nil, shardedSoftMax},
		{training("cross-entropy", "float32", 512, 128256), dist.Spec{"", meshAxis}, nil, func(g *graph, p dist.Partition) (*node, error) {
			return p.CrossEntropy(g.variable("logits", p.Shape()...), labels(g))
		}},
		{training("linear-loss", "float32", 128, 256, 128256), dist.Spec{"", meshAxis}, []int{128, 128256}, func(g *graph, p dist.Partition) (*node, error) {
			x := g.variable("x", g.Shape[:2]...)
			g.deviation = 1.0 / 16
			return p.LinearCrossEntropy(x, g.variable("weight", p.Shape()[1], g.Shape[1]), labels(g))
		}},
	}
}

// compareRanks times each case on all the ranks, and by turns on the first alone, while the others sleep.
func (s *suite) compareRanks(out io.Writer) error {
	return dist.Run(func(w *dist.World) error {
		if w.Rank() > 0 {
			out = io.Discard
		}
		mesh, err := w.Mesh(dist.Axis{Name: meshAxis, Size: -1})
		if err != nil {
			return err
		}
		_, _ = fmt.Fprintf(out, "%s each; %d ranks\n\n", s.dev.name, w.Size())
		printColumns(out, "case", "axis cut", "one rank ms", "all ms", "speed-up", "one rank MiB", "each of all MiB", "all-reduces", "their bytes")
		for _, c := range shardedCases() {
			if err := s.compareSharded(out, w, mesh, c); err != nil {
				return fmt.Errorf("%v: %w", c.workload, err)
			}
		}
		return nil
	})
}

func (s *suite) compareSharded(out io.Writer, w *dist.World, mesh *dist.Mesh, c shardedCase) error {
	if c.whole == nil {
		c.whole = c.Shape
	}
	var contenders [2]*contender // alone, and together
	for i, spec := range []dist.Spec{nil, c.spec} {
		p, err := mesh.Partition(c.whole, spec)
		if err != nil {
			return err
		}
		if contenders[i], err = s.prepare(c.workload, func(g *graph) (*node, error) { return c.sharded(g, p) }); err != nil {
			return err
		}
		for _, n := range contenders[i].output.Graph().Inputs() {
			contenders[i].bytes += int(n.Value().MemSize())
		}
	}
	alone, together := contenders[0], contenders[1]
	const stepsPerTurn = 8
	for range rounds {
		// An unsharded op sends nothing, so the first rank can run it by itself.
		if w.Rank() > 0 {
			time.Sleep(s.budget / rounds)
		} else if err := alone.sample(s.budget / rounds); err != nil {
			return err
		}
		w.ResetTraffic()
		for range stepsPerTurn {
			if err := together.sample(0); err != nil {
				return err
			}
		}
	}
	sent, one, all := w.Traffic().AllReduce, alone.result(), together.result()
	printCells(out, c.String(), fmt.Sprint(len(c.spec)-1), milliseconds(one), milliseconds(all), cell("%.2f×", one.seconds/all.seconds),
		mebibytes(one), mebibytes(all), fmt.Sprint(sent.Calls/stepsPerTurn), fmt.Sprint(sent.Bytes/stepsPerTurn))
	return errors.Join(alone.vm.Close(), together.vm.Close())
}
