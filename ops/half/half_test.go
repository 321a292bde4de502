package half_test

import (
	"fmt"
	"log"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/x448/float16"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/ops"
	"github.com/fusegrad/fusegrad/ops/half"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func Example() {
	x := must(half.New(half.BFloat16, []float32{0, 1, 0.1, 0.1}, 2, 2))
	fmt.Println(x.Data())

	y := must(ops.SoftMax(gorgonia.NodeFromAny(gorgonia.NewGraph(), x, gorgonia.WithName("x"))))
	if err := must(half.NewTapeMachine(y.Graph())).RunAll(); err != nil {
		log.Fatal(err)
	}
	fmt.Println(must(half.Float32s(y.Value())))
	fmt.Printf("%.2f", must(half.Convert(y.Value(), tensor.Float32)))
	// Output:
	// [0 1 0.100097656 0.100097656]
	// [0.26953125 0.73046875 0.5 0.5]
	// ⎡0.27  0.73⎤
	// ⎣0.50  0.50⎦
}

func TestTensorsOfTheScalarTypesHaveTheDtypes(t *testing.T) {
	require.Equal(t, half.Float16, tensor.New(tensor.WithBacking([]float16.Float16{1, 2})).Dtype())
	require.Equal(t, half.BFloat16, tensor.New(tensor.WithBacking([]half.BF16{half.NewBF16(1), 2})).Dtype())
	require.Equal(t, uintptr(2), half.BFloat16.Size())
}

func TestViewsAreFilledAndRead(t *testing.T) {
	whole := must(half.New(half.Float16, []float32{1, 2, 3, 4, 5, 6}, 2, 3))
	column := must(whole.Slice(nil, gorgonia.S(1)))
	require.Equal(t, []float32{2, 5}, must(half.Float32s(column)))
	require.NoError(t, half.Fill(column, -0.5))
	require.NoError(t, whole.T())
	require.Equal(t, []float32{1, 4, -0.5, -0.5, 3, 6}, must(half.Float32s(whole)))
	require.Equal(t, []float32{7}, must(half.Float32s(must(half.Convert(gorgonia.NewF64(7), half.BFloat16)))))
}

func TestBadArguments(t *testing.T) {
	second := func(_ *tensor.Dense, err error) error { return err }
	for message, err := range map[string]error{
		"half.New: 3 values do not fill shape [2 2]": second(half.New(half.Float16, make([]float32, 3), 2, 2)),
		"0 values do not fill shape [0]":             second(half.New(half.Float16, nil)),
		"half.New: cannot convert to int":            second(half.New(tensor.Int, []float32{1})),
		"half.Convert: the value is nil":             second(half.Convert(nil, half.Float16)),
		"half.Fill: the tensor is nil":               half.Fill((*tensor.Dense)(nil), 1),
		"half.Fill: the tensor has type int":         half.Fill(tensor.New(tensor.WithBacking([]int{1})), 1),
	} {
		require.ErrorContains(t, err, message)
	}
}
