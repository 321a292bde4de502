package program

import (
	"fmt"
	"strings"
)

// String gives a line to each instruction. Temporaries are numbered, and other values go by their names.
func (p Program) String() string {
	numbers := map[*Value]int{}
	name := func(v *Value) string {
		if v.Role != Temporary {
			return v.Name
		}
		if _, ok := numbers[v]; !ok {
			numbers[v] = len(numbers)
		}
		return fmt.Sprint("%", numbers[v])
	}
	var text strings.Builder
	for _, in := range p {
		var reads, writes []string
		for i, v := range in.Reads {
			reads = append(reads, name(v))
			if m, ok := in.Op.(Map); ok {
				reads[i] += m.Views[i].String()
			}
		}
		for _, v := range in.Writes {
			writes = append(writes, fmt.Sprintf("%s %v%v", name(v), v.Type, v.Shape))
		}
		if len(writes) > 0 {
			text.WriteString(strings.Join(writes, ", ") + " = ")
		}
		fmt.Fprintf(&text, "%v(%s)\n", in.Op, strings.Join(reads, ", "))
	}
	return text.String()
}
