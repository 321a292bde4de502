package native

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"strings"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/value"
)

// IsLooseConstant reports whether n is a constant that is not yet a node of any graph.
func IsLooseConstant(n *Node) bool { return IsConstant(n) && (n.Graph() == nil || n.ID() < 0) }

// AddConstant returns a node of g that has the value of constant c. Gorgonia itself would take any constant of the
// same name, or one that prints alike. A large tensor prints only its ends, and an unnamed one is named as it prints.
func AddConstant(g *gorgonia.ExprGraph, c *Node) (*Node, error) {
	digest, err := digestOf(c)
	if err != nil {
		return nil, fmt.Errorf("the value of %s %w", c.Name(), err)
	}
	names := []string{c.Name(), fmt.Sprintf("%s #%x", c.Name(), digest[:8])}
	if isNamedAsItPrints(c) { // which is left to the constants of native ops
		names = names[1:]
	}
	for _, name := range names {
		named, size := gorgonia.NewConstant(c.Value(), gorgonia.WithName(name)), len(g.AllNodes())
		hash := freeHash(g, binary.LittleEndian.Uint32(digest))
		setHash(named, hash)
		n := g.AddNode(named)
		if len(g.AllNodes()) > size {
			setHash(n, hash) // it is a clone, which has lost the hash
			return n, nil
		}
		if other, err := digestOf(n); err == nil && bytes.Equal(other, digest) {
			return n, nil
		}
	}
	return nil, fmt.Errorf("the constant %s has changed since an op was given it; give the op a new one under another name", c.Name())
}

// isNamedAsItPrints spares a large tensor the printing, which is slow, if the name has none of a tensor's brackets.
func isNamedAsItPrints(c *Node) bool {
	mayBe := c.Shape().TotalSize() <= 1 || strings.ContainsAny(c.Name(), "[⎡")
	return mayBe && c.Name() == fmt.Sprint(c.Value())
}

func digestOf(c *Node) ([]byte, error) {
	spec := value.SpecOf(c)
	if spec.Type() == 0 {
		return nil, fmt.Errorf("has type %v, which is not supported", spec.Dtype)
	}
	elements, err := spec.Read(c.Value(), new(kernel.Buffer))
	if err != nil {
		return nil, err
	}
	h := sha256.New()
	_, _ = fmt.Fprint(h, spec)
	_, _ = h.Write(kernel.Elements[byte](elements))
	return h.Sum(nil), nil
}
