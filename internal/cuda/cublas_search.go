package cuda

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

const cublasVariable = "FUSEGRAD_CUBLAS"

var cublasNames = []string{"libcublas.so.13", "libcublas.so.12"}

// Where, below an installation's prefix, the toolkit, conda and NVIDIA's wheels put the library.
var cublasFolders = []string{
	"lib64", "lib", "targets/*/lib",
	"lib/python3*/*-packages/nvidia/cublas/lib", "lib/python3*/*-packages/nvidia/cu1*/lib",
}

// cublasCandidates lists what to try loading, the user's choice alone if there is one.
func cublasCandidates() []string {
	if path := os.Getenv(cublasVariable); path != "" {
		if absolute, err := filepath.Abs(path); err == nil {
			path = absolute
		}
		return []string{path}
	}
	candidates := slices.Clone(cublasNames)
	for _, prefix := range installPrefixes() {
		for _, folder := range cublasFolders {
			for _, name := range cublasNames {
				found, _ := filepath.Glob(filepath.Join(prefix, folder, name)) // a malformed prefix holds nothing
				candidates = append(candidates, found...)
			}
		}
	}
	return candidates
}

func installPrefixes() (prefixes []string) {
	for _, variable := range []string{"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"} {
		if prefix := os.Getenv(variable); prefix != "" {
			prefixes = append(prefixes, prefix)
		}
	}
	for _, program := range []string{"nvcc", "python3"} {
		if path, err := exec.LookPath(program); err == nil {
			prefixes = append(prefixes, filepath.Dir(filepath.Dir(path)))
		}
	}
	if home, err := os.UserHomeDir(); err == nil {
		prefixes = append(prefixes, filepath.Join(home, ".local"))
	}
	return append(prefixes, "/usr/local/cuda*", "/opt/cuda", "/usr/local", "/usr")
}
