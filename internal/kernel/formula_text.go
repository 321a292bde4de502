package kernel

import (
	"fmt"
	"strings"
)

var termNames = map[TermKind][]string{
	UnaryTerm: {
		Abs: "abs", Sign: "sign", Ceil: "ceil", Floor: "floor", Sin: "sin", Cos: "cos", Exp: "exp", Log: "log", Log2: "log2",
		Neg: "neg", Square: "square", Sqrt: "sqrt", Inverse: "inverse", InverseSqrt: "rsqrt", Cube: "cube", Tanh: "tanh",
		Sigmoid: "sigmoid", Log1p: "log1p", Expm1: "expm1", Softplus: "softplus",
	},
	BinaryTerm: {
		Add: "add", Sub: "sub", Mul: "mul", Div: "div", Pow: "pow",
		Less: "lt", Greater: "gt", LessEqual: "le", GreaterEqual: "ge", Equal: "eq", NotEqual: "ne", Maximum: "max", Minimum: "min",
	},
	ActivationTerm: {GELU: "gelu", GELUGrad: "geluGrad", SwiGLU: "swiglu", SwiGLUGrad: "swigluGrad"},
	RoundTerm:      {Float16: "float16", BFloat16: "bfloat16"},
	SelectTerm:     {"select"},
}

// String gives the results as expressions of the inputs x0, x1 and so on. A term that is used twice is named first.
func (f Formula) String() string {
	uses := make([]int, len(f.Terms))
	for _, t := range f.Terms {
		for _, arg := range t.Args[:t.Arity()] {
			uses[arg]++
		}
	}
	for _, result := range f.Results {
		uses[result]++
	}
	texts := make([]string, len(f.Terms))
	list := func(terms []int) string {
		var items []string
		for _, term := range terms {
			items = append(items, texts[term])
		}
		return strings.Join(items, ", ")
	}
	var named []string
	for i, t := range f.Terms {
		switch t.Kind {
		case InputTerm:
			texts[i] = fmt.Sprint("x", t.Func)
		case ConstantTerm:
			texts[i] = fmt.Sprint(t.Value)
		default:
			texts[i] = fmt.Sprintf("%s(%s)", termNames[t.Kind][t.Func], list(t.Args[:t.Arity()]))
		}
		if uses[i] > 1 && t.Arity() > 0 {
			name := fmt.Sprint("t", len(named))
			named = append(named, name+" = "+texts[i])
			texts[i] = name
		}
	}
	return strings.Join(append(named, list(f.Results)), "; ")
}
