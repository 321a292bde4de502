package nn

import (
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"sync"
	"weak"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

// Params holds the parameters of a model. Their first values depend only on
// the seed and their names, not on the order in which they are made.
type Params struct {
	dtype tensor.Dtype
	seed  uint64
	all   []*Param
}

// NewParams returns an empty set of parameters of a floating-point type.
// Those of a half type serve for inference; to train, keep float32 ones and use [Cast].
func NewParams(dt tensor.Dtype, seed uint64) *Params { return &Params{dtype: dt, seed: seed} }

// All lists the parameters, in the order in which they were made.
func (p *Params) All() []*Param { return slices.Clone(p.all) }

// Remove takes a parameter out of the set, so that it is no longer listed, saved or loaded, and its
// name is free. It is for one that no layer uses any more, such as a Bias that is then set to nil.
func (p *Params) Remove(param *Param) error {
	switch {
	case p == nil:
		return errors.New("nn.Params.Remove: params is nil")
	case param == nil:
		return errors.New("nn.Params.Remove: the parameter is nil; remove it before you set its field to nil")
	case !slices.Contains(p.all, param):
		return fmt.Errorf("nn.Params.Remove: %s is not one of these parameters", param.name)
	}
	p.all = slices.DeleteFunc(p.all, func(other *Param) bool { return other == param })
	return nil
}

// Nodes returns the nodes of the parameters that g uses, for gorgonia.Grad and a solver.
func (p *Params) Nodes(g *gorgonia.ExprGraph) (nodes gorgonia.Nodes) {
	for _, param := range p.all {
		if n := param.find(g); n != nil {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// Add makes a parameter of weights, for a layer of your own. It copies nothing, so training changes
// that tensor. The tensor must be packed, and may have another floating-point type than the rest.
func (p *Params) Add(name string, weights *tensor.Dense) (*Param, error) {
	err := p.checkName(name)
	if err == nil {
		err = checkWeights(name, weights)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.Params.Add: %w", err)
	}
	param := &Param{name: name, value: weights}
	p.all = append(p.all, param)
	return param, nil
}

func checkWeights(name string, weights *tensor.Dense) error {
	switch {
	case name == "":
		return errors.New("the name is empty")
	case weights == nil:
		return fmt.Errorf("the weights of %s are nil", name)
	case !value.TypeOf(weights.Dtype()).IsFloat():
		return fmt.Errorf("%s has type %s; want %s", name, value.Name(weights.Dtype()), value.FloatNames)
	case weights.Dims() == 0 || weights.Size() == 0:
		return fmt.Errorf("%s has shape %v; want at least one axis and one element", name, []int(weights.Shape()))
	case !value.Spec{Dtype: weights.Dtype(), Shape: weights.Shape()}.IsPacked(weights):
		return fmt.Errorf("%s is a view with gaps, a lazy transpose or a masked tensor; materialize it first", name)
	}
	return nil
}

func (p *Params) checkName(name string) error {
	if p == nil {
		return errors.New("params is nil")
	}
	if slices.ContainsFunc(p.all, func(other *Param) bool { return other.name == name }) {
		return fmt.Errorf("the name %q is taken; Gorgonia would merge the two nodes", name)
	}
	return nil
}

func (p *Params) add(name string, draw func(*rand.Rand) float64, shape ...int) (*Param, error) {
	if err := p.checkName(name); err != nil {
		return nil, err
	}
	if !value.TypeOf(p.dtype).IsFloat() {
		return nil, fmt.Errorf("parameters have type %s; want %s", value.Name(p.dtype), value.FloatNames)
	}
	if slices.ContainsFunc(shape, func(d int) bool { return d < 1 }) {
		return nil, fmt.Errorf("%s cannot have shape %v", name, shape)
	}
	spec := value.Spec{Dtype: p.dtype, Shape: shape}
	data, err := spec.AllocHost()
	if err != nil {
		return nil, fmt.Errorf("%s cannot have shape %v: %w", name, shape, err)
	}

	stream := fnv.New64a()
	_, _ = stream.Write([]byte(name))
	random := rand.New(rand.NewPCG(p.seed, stream.Sum64()))
	for i := range data.Len {
		data.SetFloat(i, draw(random))
	}
	param := &Param{name: name, value: spec.Dense(data)}
	p.all = append(p.all, param)
	return param, nil
}

// Param is one named tensor of weights.
type Param struct {
	name  string
	value *tensor.Dense

	mu    sync.Mutex
	nodes []weak.Pointer[Node] // in the graphs that are still in use
}

// Name is the name of the parameter, and of its nodes. Where a graph holds several
// parameters of one name, as of a model and its copy, the later nodes end in #2, #3 and so on.
func (p *Param) Name() string { return p.name }

// Value returns the weights themselves, which every graph shares. While they
// are kept on a GPU it is as of the last copy to the host.
func (p *Param) Value() *tensor.Dense { return p.value }

// Fetch returns the weights as they now are. That is [Param.Value], or a copy if a GPU has changed them since.
func (p *Param) Fetch() (*tensor.Dense, error) {
	weights, err := p.fetch()
	if err != nil {
		return nil, fmt.Errorf("nn.Param.Fetch: %s: %w", p.name, err)
	}
	return p.spec().Dense(weights), nil
}

// Node returns the parameter's node in g, adding it if need be.
func (p *Param) Node(g *gorgonia.ExprGraph) (*Node, error) {
	if g == nil {
		return nil, fmt.Errorf("no graph to put %s in", p.name)
	}
	if n := p.find(g); n != nil {
		return n, nil
	}
	name, err := p.freeName(g)
	if err != nil {
		return nil, err
	}
	// A header of its own, because Gorgonia's Mul transposes its operands' headers for a moment.
	n := gorgonia.NewTensor(g, p.value.Dtype(), p.value.Dims(), gorgonia.WithName(name),
		gorgonia.WithShape(p.value.Shape()...), gorgonia.WithValue(p.value.ShallowClone()))
	param.NoteOwner(n, p.identity().Key)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.nodes = append(slices.DeleteFunc(p.nodes, func(n weak.Pointer[Node]) bool { return n.Value() == nil }), weak.Make(n))
	return n, nil
}

// nodeName is the name of the parameter's node in a graph that has some namesakes of it already.
func (p *Param) nodeName(namesakes int) string {
	if namesakes == 0 {
		return p.name
	}
	return fmt.Sprintf("%s#%d", p.name, namesakes+1)
}

// freeName steps around the nodes of other parameters, which Gorgonia would merge with a new one of their name.
func (p *Param) freeName(g *gorgonia.ExprGraph) (string, error) {
	for namesakes := 0; ; namesakes++ {
		name := p.nodeName(namesakes)
		taken := g.ByName(name)
		if len(taken) == 0 {
			return name, nil
		}
		if !param.HasOtherOwner(taken[0], p.identity().Key) {
			return "", fmt.Errorf("the graph has another node named %q", name)
		}
	}
}

// liveNodes are the nodes that still hold the weights.
func (p *Param) liveNodes() (all gorgonia.Nodes) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pointer := range p.nodes {
		if n := pointer.Value(); n != nil && p.isValueOf(n) {
			all = append(all, n)
		}
	}
	return all
}

func (p *Param) isValueOf(n *Node) bool {
	v := n.Value()
	if r, ok := v.(*value.Resident); ok {
		v = r.Home
	}
	return value.Address(v) == value.Address(p.value)
}

// residents are the copies of the weights that devices keep.
func (p *Param) residents() (all []*value.Resident) {
	for _, n := range p.liveNodes() {
		if r, ok := n.Value().(*value.Resident); ok && !slices.Contains(all, r) {
			all = append(all, r)
		}
	}
	return all
}

func (p *Param) spec() value.Spec { return value.Spec{Dtype: p.value.Dtype(), Shape: p.value.Shape()} }

// fetch returns the weights as they now are, wherever that is.
func (p *Param) fetch() (kernel.Buffer, error) {
	for _, r := range p.residents() {
		if r.Changed {
			return p.spec().Fetch(r)
		}
	}
	return p.spec().Fetch(p.value)
}

// fetchAs is fetch in some type.
func (p *Param) fetchAs(t kernel.Type) (kernel.Buffer, error) {
	weights, err := p.fetch()
	if err != nil || weights.Type == t {
		return weights, err
	}
	converted, err := kernel.AllocHost(t, weights.Len)
	if err != nil {
		return converted, err
	}
	return converted, cpu.Backend{}.Run("", kernel.Cast{Src: weights, Dst: converted})
}

// set replaces the weights, on the host and on every device, and drops the gradients of the old ones.
func (p *Param) set(weights kernel.Buffer) error {
	param.NoteLoad(param.KeyOf(p.value))
	for _, n := range p.liveNodes() {
		param.Discard(n)
	}
	err := p.spec().Update(p.value, func(b kernel.Buffer) error { return cpu.Backend{}.Upload(b, weights) })
	for _, r := range p.residents() {
		err = errors.Join(err, r.Device.Use(func() error {
			r.Changed = false
			r.Version++
			return r.Device.Upload(r.Buffer, weights)
		}))
	}
	return err
}

// nodeFor is the parameter's node in the graph of x, cast to the type of x if it suits that.
// Half weights stay as they are beside a float32 x, since products widen them as they read.
func (p *Param) nodeFor(x *Node) (*Node, error) {
	in, err := adapter.DescribeFloat("x", x)
	if err != nil {
		return nil, err
	}
	n, err := p.Node(x.Graph())
	if err != nil || !p.suits(in) || in.Dtype == tensor.Float32 {
		return n, err
	}
	return ops.Cast(n, in.Dtype)
}

// suits reports whether p can be used with x: as it is, as float32 master weights, or as weights stored in a half type.
func (p *Param) suits(x adapter.Operand) bool {
	return x.GoesWith(p.value.Dtype()) || p.spec().Type().IsHalf()
}

func (p *Param) find(g *gorgonia.ExprGraph) *Node {
	for namesakes := 0; ; namesakes++ {
		named := g.ByName(p.nodeName(namesakes))
		if len(named) == 0 {
			return nil
		}
		for _, n := range named {
			if n.IsVar() && p.isValueOf(n) {
				return n
			}
		}
	}
}

func (p *Param) hasRank(rank int) bool { return p != nil && p.value != nil && p.value.Dims() == rank }
