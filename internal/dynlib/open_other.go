//go:build !((linux || darwin) && (amd64 || arm64))

package dynlib

import (
	"fmt"
	"runtime"
)

var errPlatform = fmt.Errorf("shared libraries are not supported on %s/%s", runtime.GOOS, runtime.GOARCH)

func open(string) (uintptr, error) { return 0, errPlatform }

func symbol(uintptr, string) (uintptr, error) { return 0, errPlatform }

func call(uintptr, []uintptr) uintptr { panic(errPlatform) } // no Func can have been bound
