// Package dynlib opens shared libraries at run time, without cgo.
package dynlib

import "fmt"

// Library is an open shared library. It is never closed.
type Library struct {
	path   string
	handle uintptr
}

// Open loads a library by path, or by name through the system's search.
func Open(path string) (Library, error) {
	handle, err := open(path)
	return Library{path, handle}, err
}

// Address is where a variable of the library lies.
func (l Library) Address(name string) (uintptr, error) {
	address, err := symbol(l.handle, name)
	if err != nil {
		err = fmt.Errorf("%s has no %s: %w", l.path, name, err)
	}
	return address, err
}

// Func is a C function whose arguments are integers or pointers and whose result is a status.
type Func struct {
	Name    string
	Address uintptr // set by Bind
}

// Bind looks up each function by its name.
func (l Library) Bind(funcs ...*Func) (err error) {
	for _, f := range funcs {
		if f.Address, err = l.Address(f.Name); err != nil {
			return err
		}
	}
	return nil
}

// Call calls f. A pointer converted to uintptr in the argument list stays alive and in place.
//
//go:uintptrescapes
func (f *Func) Call(args ...uintptr) int { return int(int32(call(f.Address, args))) }
