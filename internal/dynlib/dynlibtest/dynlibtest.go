//go:build linux && (amd64 || arm64)

// Package dynlibtest puts Go functions in the place of a shared library's.
package dynlibtest

import (
	"testing"

	"github.com/ebitengine/purego"

	"github.com/fusegrad/fusegrad/internal/dynlib"
)

// Replace makes f call fake until the test ends. fake takes the first of f's
// arguments, as integers or pointers, and returns the status as an int.
func Replace(t *testing.T, f *dynlib.Func, fake any) {
	actual := f.Address
	f.Address = purego.NewCallback(fake)
	t.Cleanup(func() { f.Address = actual })
}
