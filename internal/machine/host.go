package machine

import (
	"fmt"
	"log/slog"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// hostOp is an op that has no kernel. It runs as Gorgonia wrote it, on copies of its operands.
type hostOp struct {
	device   *Device
	node     *Node
	operands []value.Spec
}

func (c *compiler) onHost(n *Node) hostOp {
	op := n.Op()
	if kind := fmt.Sprintf("%T", native.Op(n)); !c.warned[kind] && !c.device.isHost() {
		c.warned[kind] = true
		slog.Warn("fusegrad: an op has no device kernel, so it runs on the host through a copy", "op", op.String(), "type", kind)
	}
	if trainable, ok := op.(gorgonia.TrainModeOp); ok {
		_ = trainable.SetTraining(true) // as Gorgonia's machines do, error and all
	}
	h := hostOp{device: c.device, node: n}
	for _, child := range native.Children(n) {
		h.operands = append(h.operands, value.SpecOf(child))
	}
	return h
}

func (h hostOp) Name() string { return h.node.Op().String() }

func (h hostOp) String() string { return "host{" + h.Name() + "}" }

func (h hostOp) Call(reads, writes []kernel.Buffer) kernel.Call {
	return kernel.Procedure{Run: func(kernel.Executor, string) (err error) {
		operands := make([]gorgonia.Value, len(reads))
		for i, spec := range h.operands {
			operands[i], err = h.device.download(spec, reads[i])
			if err != nil {
				return err
			}
		}
		v, err := h.node.Op().Do(operands...)
		if err != nil {
			return err
		}
		host, err := value.SpecOf(h.node).Read(v, new(kernel.Buffer))
		if err != nil {
			return fmt.Errorf("the result %w", err)
		}
		return h.device.Upload(writes[0], host)
	}}
}

// readOp is a gorgonia.Read: it copies a value to a variable of the user's.
type readOp struct {
	device *Device
	spec   value.Spec
	into   *gorgonia.Value
}

func (readOp) String() string { return "Read" }

func (r readOp) Call(reads, _ []kernel.Buffer) kernel.Call {
	return kernel.Procedure{Run: func(kernel.Executor, string) (err error) {
		if *r.into != nil && r.spec.IsPacked(*r.into) {
			return r.spec.Update(*r.into, func(host kernel.Buffer) error { return r.device.Download(host, reads[0]) })
		}
		*r.into, err = r.device.download(r.spec, reads[0])
		return err
	}}
}

// sizeOf is the value of a SizeOf node, which the shapes settle in advance.
func sizeOf(n *Node) (gorgonia.Value, error) {
	size := 1
	if shape := native.Children(n)[0].Shape(); len(shape) > 0 {
		size = shape[native.Int(n, "axis")]
	}
	switch spec := value.SpecOf(n); {
	case spec.Type().IsFloat():
		host := spec.NewHost()
		host.SetFloat(0, float64(size))
		return spec.Wrap(host), nil
	case spec.Dtype == gorgonia.Int:
		return gorgonia.NewI(size), nil
	default:
		return nil, fmt.Errorf("%s: the size of a %v tensor is not supported", n.Name(), spec.Dtype)
	}
}
