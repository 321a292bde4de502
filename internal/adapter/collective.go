package adapter

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Collective describes an op that all processes must run at the same point.
//
// Gorgonia's order depends on the whole graph, which may differ from process to
// process. So each such node gets a child that hangs on the one made before it.
type Collective struct {
	Backward bool // the gradients communicate too
	// The mesh axes along which only the result, or only the input, is the same in all processes.
	Joins, Forks Axes
	// Scatters says that the input differs too along Forks: it is each process's term of a sum.
	Scatters bool
	// Fail is told when the op's work fails, since the other processes would wait for it.
	Fail func(op string, err error)
}

// String sets it apart from others over the same processes, as an attribute of an [Op].
func (c *Collective) String() string {
	return fmt.Sprint("backward ", c.Backward, ", scatters ", c.Scatters)
}

func (c *Collective) watch(call kernel.Call) kernel.Call {
	return kernel.Procedure{Run: func(w kernel.Executor, op string) error {
		err := w.Run(op, call)
		if err != nil {
			c.Fail(op, err)
		}
		return err
	}}
}

func (c *Collective) watchAll(def *Def) {
	forward := def.Forward
	def.Forward = func(a Args) kernel.Call { return c.watch(forward(a)) }
	def.Grads = slices.Clone(def.Grads)
	for i, g := range def.Grads {
		def.Grads[i].Kernel = func(a Args) kernel.Call { return c.watch(g.Kernel(a)) }
		if g.Early != nil {
			def.Grads[i].Early = func(a Args, upstream float64) kernel.Call { return c.watch(g.Early(a, upstream)) }
		}
	}
}

// afterLastCollective appends the child that orders a new node, if there is an earlier one.
func afterLastCollective(g *gorgonia.ExprGraph, children gorgonia.Nodes) (gorgonia.Nodes, error) {
	for _, n := range slices.Backward(g.AllNodes()) {
		if b := ours(n); b != nil && b.ordered {
			turn, err := marker(turnName, n)
			return append(children, turn), err
		}
	}
	return children, nil
}

func collectiveOf(n *Node) Collective {
	if f, ok := n.Op().(*forward); ok && f.def.Collective != nil {
		return *f.def.Collective
	}
	return Collective{}
}
