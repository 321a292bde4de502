// Package dist shards tensors and ops across the processes of an Open MPI job.
// The library is loaded at run time, so there is no cgo. Started without mpirun,
// a program is a world of one and needs no MPI at all. On Linux, a program that
// imports this package is linked dynamically and needs glibc, with or without MPI.
//
// Every rank runs the same program: it makes the same calls of this package in
// the same order, on one goroutine at a time, and runs the same machines.
//
// Gradients follow one rule: a value that is the same on several ranks is one
// value, and each of them gets its whole gradient. Where those ranks go on to use
// it in different ways, pass it through [Mesh.Fork] first.
package dist

import (
	"fmt"

	"gorgonia.org/gorgonia"
)

// Node is a node of a Gorgonia graph.
type Node = gorgonia.Node

// named puts the op's name before any error.
func named(op string, err *error) {
	if *err != nil {
		*err = fmt.Errorf("%s: %w", op, *err)
	}
}
