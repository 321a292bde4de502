package cuda

import (
	"bytes"
	"compress/gzip"
	"embed"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

//go:generate go run ./mirror
//go:generate bash kernels/build.sh

//go:embed kernels/ptx/*.ptx.gz
var ptx embed.FS

// kernelName names a kernel of one source file, as compiled for one storage type.
type kernelName struct {
	source, name string
	stored       kernel.Type
}

func kernelOf(source, name string, stored kernel.Type) kernelName {
	return kernelName{source, name, stored}
}

func readPTX(file string) ([]byte, error) {
	packed, err := ptx.ReadFile("kernels/ptx/" + file)
	if err != nil {
		return nil, err
	}
	text, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(text)
}

const entryStart, entryEnd = "\n.visible .entry ", "\n}\n"

// onlyKernel cuts every other kernel out of PTX, since the driver compiles all that it is given.
func onlyKernel(text []byte, name string) []byte {
	pieces := bytes.Split(text, []byte(entryStart))
	for i, piece := range pieces[1:] {
		if bytes.HasPrefix(piece, []byte(name+"(")) {
			pieces[i+1] = append([]byte(entryStart), piece...)
			continue
		}
		_, pieces[i+1], _ = bytes.Cut(piece, []byte(entryEnd)) // what follows may be a function that it calls
	}
	return bytes.Join(pieces, []byte("\n"))
}

// function loads a kernel when it is first wanted.
func (d *Device) function(k kernelName, dynamicShared bool) (uintptr, error) {
	if f, ok := d.functions[k]; ok {
		return f, nil
	}
	if err := d.checkType(k.stored); err != nil {
		return 0, err
	}
	f, err := d.load(k)
	if err == nil && dynamicShared {
		err = call(cuFuncSetAttribute, f, funcMaxDynamicShared, uintptr(d.sharedPerBlock-staticShared))
	}
	if err != nil {
		return 0, fmt.Errorf("kernel %s: %w", k.name, err)
	}
	d.functions[k] = f
	return f, nil
}

func (d *Device) checkType(stored kernel.Type) error {
	if stored == kernel.BFloat16 && d.computeMajor < 8 {
		return fmt.Errorf("bfloat16 needs compute capability 8, and %s has %d; use float16", d.Name, d.computeMajor)
	}
	return nil
}

func (d *Device) load(k kernelName) (uintptr, error) {
	slog.Debug("fusegrad: loading a GPU kernel", slog.String("source", k.source), slog.String("name", k.name), slog.Any("type", k.stored))
	text, err := readPTX(fmt.Sprintf("%s_%v.ptx.gz", k.source, k.stored))
	if err != nil {
		return 0, err
	}
	text, err = d.uncovered(onlyKernel(text, k.name))
	if err != nil {
		return 0, err
	}
	return d.compile(text, k.name)
}

// compile has the driver compile PTX, and finds a kernel in it.
func (d *Device) compile(text []byte, name string) (f uintptr, err error) {
	image := slices.Concat(text, []byte{0})
	var module uintptr
	if err := call(cuModuleLoadData, uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&image[0]))); err != nil {
		return 0, err
	}
	d.modules = append(d.modules, module)
	err = call(cuModuleGetFunction, uintptr(unsafe.Pointer(&f)), module, uintptr(unsafe.Pointer(cString(name))))
	return f, err
}
