package fuse_test

import (
	"fmt"
	"log"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops/fuse"
)

var must = gorgonia.Must

func matrix(g *gorgonia.ExprGraph, name string, values ...float32) *gorgonia.Node {
	return gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(2, 2), tensor.WithBacking(values)), gorgonia.WithName(name))
}

func ExampleRewrite() {
	g := gorgonia.NewGraph()
	x, w, oneHot := matrix(g, "x", 200, 0, 0, 0), matrix(g, "w", 1, 0, 0, 1), matrix(g, "y", 1, 0, 0, 1)
	logs := must(gorgonia.Log(must(gorgonia.SoftMax(must(gorgonia.Mul(x, w))))))
	cost := must(gorgonia.Neg(must(gorgonia.Mean(must(gorgonia.HadamardProd(oneHot, logs))))))

	outputs, report, err := fuse.Rewrite(cost)
	if err == nil {
		_, err = gorgonia.Grad(outputs[0], w)
	}
	if err == nil {
		err = fuse.NewTapeMachine(g).RunAll()
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report)
	fmt.Println(outputs[0].Value())
	// Output:
	// fused: LinearCrossEntropy at neg(%a) []
	// 0.1732868
}

// BenchmarkRewrite includes the time in which Gorgonia makes the new nodes.
func BenchmarkRewrite(b *testing.B) {
	for _, nodes := range []int{1000, 10000} {
		b.Run(fmt.Sprint(nodes), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				g := gorgonia.NewGraph()
				x, w := matrix(g, "x", 1, 2, 3, 4), matrix(g, "w", 1, 0, 0, 1)
				for len(g.AllNodes()) < nodes {
					q := must(gorgonia.Tanh(must(gorgonia.Mul(x, w))))
					p := must(gorgonia.SoftMax(must(gorgonia.Mul(q, must(gorgonia.Transpose(x))))))
					x = must(gorgonia.Add(x, must(gorgonia.Mul(p, x))))
				}
				b.StartTimer()
				_, report, err := fuse.Rewrite(x)
				require.NoError(b, err)
				require.Greater(b, report.Count(fuse.Attention), nodes/8)
			}
		})
	}
}
