package program

import "slices"

// DropDeadCode removes the instructions, and the outputs of Maps, on which no result depends.
func DropDeadCode(p Program) Program {
	read := map[*Value]bool{}
	needed := func(v *Value) bool { return v.Role == Result || read[v] }
	var kept Program
	for _, in := range slices.Backward(p) {
		wanted := slices.DeleteFunc(slices.Clone(in.Writes), func(v *Value) bool { return !needed(v) })
		if len(wanted) == 0 && len(in.Writes) > 0 {
			continue
		}
		if _, isMap := in.Op.(Map); isMap && len(wanted) < len(in.Writes) {
			in = join(wanted, in)
		}
		for _, v := range in.Reads {
			read[v] = true
		}
		kept = append(kept, in)
	}
	slices.Reverse(kept)
	return kept
}
