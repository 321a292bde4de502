package dist_test

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/dist"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// onMesh runs build's graph on a mesh of one axis, and prints its result. It is the same for any number of ranks.
func onMesh(build func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error)) {
	must(0, dist.Run(func(w *dist.World) error {
		g := gorgonia.NewGraph()
		y := must(build(must(w.Mesh(dist.Axis{Name: "model", Size: -1})), g))
		if err := gorgonia.NewTapeMachine(g).RunAll(); err != nil {
			return err
		}
		if w.Rank() == 0 {
			fmt.Printf("%.3f\n", y.Value().Data())
		}
		return nil
	}))
}

// shard makes an input of this rank's columns of a matrix of two rows.
func shard(m *dist.Mesh, g *gorgonia.ExprGraph, values ...float32) (dist.Partition, *dist.Node) {
	whole := tensor.New(tensor.WithShape(2, len(values)/2), tensor.WithBacking(values))
	p := must(m.Partition(whole.Shape(), dist.Spec{"", "model"}))
	return p, gorgonia.NodeFromAny(g, must(p.Shard(whole)), gorgonia.WithName("x"))
}

func labels(g *gorgonia.ExprGraph, classes ...int) *dist.Node {
	return gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking(classes)), gorgonia.WithName("labels"))
}

func ExamplePartition_ScaledSoftMax() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		p, x := shard(m, g, 1, 2, 3, 3)
		return p.AllGather(must(p.ScaledSoftMax(x, 1, ops.WithCausal())), "model")
	})
	// Output: [1.000 0.000 0.500 0.500]
}

// An op becomes a layer through nn.Func.
func ExamplePartition_Mean() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		p, x := shard(m, g, 0, 0, 0, 100)
		return nn.Sequential{nn.Tanh{}, nn.Func(p.Mean)}.Forward(x)
	})
	// Output: 0.250
}

func ExamplePartition_CrossEntropy() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		p, logits := shard(m, g, 200, 0, 0, 0)
		return p.CrossEntropy(logits, labels(g, 0, 1))
	})
	// Output: 0.347
}

func ExamplePartition_LinearCrossEntropy() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		const rows, hidden, classes = 2, 3, 1000
		logits := must(m.Partition(tensor.Shape{rows, classes}, dist.Spec{"", "model"}))
		ones := func(name string, shape ...int) *dist.Node {
			return gorgonia.NodeFromAny(g, tensor.Ones(tensor.Float32, shape...), gorgonia.WithName(name))
		}
		return logits.LinearCrossEntropy(ones("x", rows, hidden), ones("weight", logits.Shape()[1], hidden), labels(g, 7, 999))
	})
	// Output: 6.908
}

// Each rank multiplies the same v by its own columns, and the ranks add up what they get.
func ExampleMesh_AllReduce() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		_, columns := shard(m, g, 1, 2, 3, 4)
		v := gorgonia.NodeFromAny(g, tensor.Ones(tensor.Float32, 1, 2), gorgonia.WithName("v"))
		return m.AllReduce(must(gorgonia.Sum(must(gorgonia.Mul(must(m.Fork(v)), columns)))))
	})
	// Output: 10.000
}

// Each rank uses the same weight on its own columns, so its gradient is summed over the ranks.
func ExampleMesh_Fork() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		p, columns := shard(m, g, 1, 2, 3, 4)
		weight := gorgonia.NewScalar(g, tensor.Float32, gorgonia.WithValue(float32(1)))
		grads, err := gorgonia.Grad(must(p.Mean(must(gorgonia.Mul(must(m.Fork(weight)), columns)))), weight)
		return must(grads, err)[0], nil
	})
	// Output: 2.500
}

func ExamplePartition_AllGather() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		p, columns := shard(m, g, 1, 2, 3, 4)
		return p.AllGather(columns, "model")
	})
	// Output: [1.000 2.000 3.000 4.000]
}

func ExamplePartition_ReduceScatter() {
	onMesh(func(m *dist.Mesh, g *gorgonia.ExprGraph) (*dist.Node, error) {
		p := must(m.Partition(tensor.Shape{4}, dist.Spec{"model"}))
		share := gorgonia.NewVector(g, tensor.Float32, gorgonia.WithShape(4), gorgonia.WithInit(gorgonia.ValuesOf(1/float32(m.Size("model")))))
		return p.Mean(must(p.ReduceScatter(share, "model")))
	})
	// Output: 1.000
}

func ExampleMesh_DataParallel() {
	must(0, dist.Run(func(w *dist.World) error {
		mesh := must(w.Mesh(dist.Axis{Name: "data", Size: -1}))
		solver := must(mesh.DataParallel(gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(0.25)), "data"))

		g := gorgonia.NewGraph()
		weight := gorgonia.NewScalar(g, tensor.Float64, gorgonia.WithValue(1.0))
		must(gorgonia.Grad(must(gorgonia.Square(weight)), weight)) // the cost of this rank's batch
		if err := gorgonia.NewTapeMachine(g).RunAll(); err != nil {
			return err
		}
		err := solver.Step([]gorgonia.ValueGrad{weight})
		fmt.Println(weight.Value())
		return err
	}))
	// Output: 0.5
}
