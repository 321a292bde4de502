package cuda

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// library is one of NVIDIA's that does not come with the driver.
type library struct {
	variable string // by which the user may give its path
	wheel    string
	names    []string
}

var (
	cublasLibrary = library{"FUSEGRAD_CUBLAS", "cublas", []string{"libcublas.so.13", "libcublas.so.12"}}
	ncclLibrary   = library{"FUSEGRAD_NCCL", "nccl", []string{"libnccl.so.2"}}
)

// candidates lists what to try loading, the user's choice alone if there is one.
func (l library) candidates() []string {
	if path := os.Getenv(l.variable); path != "" {
		if absolute, err := filepath.Abs(path); err == nil {
			path = absolute
		}
		return []string{path}
	}
	// Where, below an installation's prefix, the toolkit, conda and NVIDIA's wheels put it.
	const wheels = "lib/python3*/*-packages/nvidia/"
	folders := []string{"lib64", "lib", "targets/*/lib", wheels + l.wheel + "/lib", wheels + "cu1*/lib"}
	candidates := slices.Clone(l.names)
	for _, prefix := range installPrefixes() {
		for _, folder := range folders {
			for _, name := range l.names {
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
