package nn

import (
	"fmt"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// tokenwise builds a loss of log-probabilities [sequences, tokens]. After an error, its methods do nothing and return nil.
type tokenwise struct {
	name              string
	logProbs          *Node // in the type that they are computed in
	sequences, tokens int
	err               error
}

func newTokenwise(name string, logProbs *Node) *tokenwise {
	t := &tokenwise{name: name}
	in, err := adapter.DescribeFloat("logProbs", logProbs)
	if err == nil && len(in.Shape) != 2 {
		err = fmt.Errorf("logProbs has shape %v; want [sequences tokens]", []int(in.Shape))
	}
	t.check(err)
	if t.err == nil {
		t.sequences, t.tokens = in.Shape[0], in.Shape[1]
		t.logProbs, t.err = ops.Cast(logProbs, in.Wide())
	}
	return t
}

func (t *tokenwise) check(err error) {
	if t.err == nil && err != nil {
		t.err = fmt.Errorf("%s: %w", t.name, err)
	}
}

// fixed checks the shape of a further input, and returns it in the type of the log-probabilities, with no gradient.
func (t *tokenwise) fixed(name string, n *Node, shape ...int) *Node {
	in, err := adapter.DescribeFloat(name, n)
	if err == nil && !slices.Equal(in.Shape, shape) {
		err = fmt.Errorf("%s has shape %v; for logProbs [%d %d], want %v", name, []int(in.Shape), t.sequences, t.tokens, shape)
	}
	t.check(err)
	n = t.apply(op.Detach{}, n)
	if t.err == nil {
		n, t.err = ops.Cast(n, t.logProbs.Dtype())
	}
	return n
}

// perToken is fixed for an input that is shaped like the log-probabilities.
func (t *tokenwise) perToken(name string, n *Node) *Node {
	return t.fixed(name, n, t.sequences, t.tokens)
}

func (t *tokenwise) apply(o adapter.Op, inputs ...*Node) (n *Node) {
	if t.err == nil {
		n, t.err = adapter.ApplyAs(t.name, o, inputs...)
	}
	return n
}

// bySequence adds up the tokens of each, into some shape.
func (t *tokenwise) bySequence(n *Node, shape ...int) *Node {
	return t.apply(op.Sum{Outer: t.sequences, Length: t.tokens, Inner: 1, Shape: shape}, n)
}

// total adds up all elements of n.
func (t *tokenwise) total(n *Node) *Node {
	if t.err != nil {
		return nil
	}
	return t.apply(op.Sum{Outer: 1, Length: n.Shape().TotalSize(), Inner: 1}, n)
}
