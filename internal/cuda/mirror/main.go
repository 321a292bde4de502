// Command mirror writes the declarations that Go and CUDA share, each side's from the other's.
// What the CUDA sources mark MIRRORED goes to arguments.go, and the enums of package kernel go
// to headers in kernels/enums. It runs in internal/cuda.
package main

import (
	"log"
	"os"
	"path/filepath"
)

func main() {
	log.SetFlags(0)
	files, err := generate(".")
	if err != nil {
		log.Fatal("mirror: ", err)
	}
	for path, text := range files {
		if err := os.WriteFile(path, text, 0o644); err != nil {
			log.Fatal("mirror: ", err)
		}
	}
}

// generate returns the text of each generated file of the back end in dir, by its path.
func generate(dir string) (map[string][]byte, error) {
	headers, err := enumHeaders(filepath.Join(dir, "..", "kernel"))
	if err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	for name, text := range headers {
		files[filepath.Join(dir, "kernels", "enums", name)] = text
	}
	paths, err := filepath.Glob(filepath.Join(dir, "kernels", "*.cu*"))
	if err != nil {
		return nil, err
	}
	var sources []source
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		sources = append(sources, source{filepath.Base(path), string(text)})
	}
	files[filepath.Join(dir, "arguments.go")], err = goDeclarations(sources)
	return files, err
}
