package adapter

import (
	"fmt"
	"reflect"
	"strings"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/value"
)

// labelOf prints an op with every attribute that is not zero, as in ops.SoftMax{Axis:1}.
// The label is what Gorgonia hashes, so two ops have one label only if they are equal.
func labelOf(name string, op Op) (string, error) {
	v := reflect.ValueOf(op)
	if kind := v.Type().Name(); !strings.HasSuffix(name, "."+kind) {
		name += ":" + kind
	}
	attributes, err := printFields(v)
	return name + "{" + attributes + "}", err
}

func printFields(v reflect.Value) (string, error) {
	var fields []string
	for i := range v.NumField() {
		field := v.Type().Field(i)
		if !field.IsExported() {
			return "", fmt.Errorf("%s is not exported", field.Name)
		}
		text, err := printAttribute(v.Field(i))
		if err != nil {
			return "", fmt.Errorf("%s: %w", field.Name, err)
		}
		switch text {
		case "", `""`, "0", "false", "[]", "{}":
		case "true":
			fields = append(fields, field.Name)
		default:
			fields = append(fields, field.Name+":"+text)
		}
	}
	return strings.Join(fields, " "), nil
}

func printAttribute(v reflect.Value) (string, error) {
	switch v.Kind() {
	case reflect.Bool:
		return fmt.Sprint(v.Bool()), nil
	case reflect.Int, reflect.Int64:
		return fmt.Sprint(v.Int()), nil
	case reflect.Float64:
		return fmt.Sprint(v.Float()), nil
	case reflect.String:
		return fmt.Sprintf("%q", v.String()), nil
	case reflect.Slice:
		return printList(v)
	case reflect.Struct:
		if dt, ok := v.Interface().(tensor.Dtype); ok {
			return value.Name(dt), nil
		}
		fields, err := printFields(v)
		return "{" + fields + "}", err
	case reflect.Pointer, reflect.Interface:
		return printReference(v)
	default:
		return "", fmt.Errorf("a %v cannot be compared", v.Type())
	}
}

func printList(v reflect.Value) (string, error) {
	elements := make([]string, v.Len())
	for i := range elements {
		var err error
		if elements[i], err = printAttribute(v.Index(i)); err != nil {
			return "", err
		}
	}
	return "[" + strings.Join(elements, " ") + "]", nil
}

// printReference serves what lives outside the op, such as a group of processes. That must name itself.
func printReference(v reflect.Value) (string, error) {
	if v.IsNil() {
		return "", nil
	}
	switch target := v.Interface().(type) {
	case *Node:
		return fmt.Sprint("node ", target.ID()), nil
	case fmt.Stringer:
		return "(" + target.String() + ")", nil
	default:
		return "", fmt.Errorf("a %T has no String method", target)
	}
}
