package value

import (
	"reflect"

	"github.com/x448/float16"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/bfloat"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// The half types, which package half exports.
var (
	Float16  = tensor.Dtype{Type: reflect.TypeFor[float16.Float16]()}
	BFloat16 = tensor.Dtype{Type: reflect.TypeFor[bfloat.BFloat16]()}
)

// FloatNames lists the floating-point types, for errors.
const FloatNames = "float32, float64, half.Float16 or half.BFloat16"

// Name is dt's name, even if it is the zero Dtype.
func Name(dt tensor.Dtype) string {
	if dt.Type == nil {
		return "no type"
	}
	if t := TypeOf(dt); t.IsHalf() { // their Go types have the names of packages
		return t.String()
	}
	return dt.String()
}

// TypeOf is the buffer type that holds dt, or 0 if there is none.
func TypeOf(dt tensor.Dtype) kernel.Type {
	switch dt {
	case tensor.Float32:
		return kernel.Float32
	case tensor.Float64:
		return kernel.Float64
	case Float16:
		return kernel.Float16
	case BFloat16:
		return kernel.BFloat16
	case tensor.Int, tensor.Int32, tensor.Int64:
		if dt.Size() == 4 {
			return kernel.Int32
		}
		return kernel.Int64
	case tensor.Bool, tensor.Uint8:
		return kernel.Uint8
	default:
		return 0
	}
}

// Compute is the type that values of type dt are computed in, and that their statistics have.
func Compute(dt tensor.Dtype) tensor.Dtype {
	if TypeOf(dt).IsHalf() {
		return tensor.Float32
	}
	return dt
}
