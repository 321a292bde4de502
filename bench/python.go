package main

import (
	"embed"
	"errors"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
)

//go:embed peer/*.py
var scripts embed.FS

// hugePages has glibc's malloc ask for transparent huge pages, as our buffers do. It needs glibc 2.35.
const hugePages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"

// warmMemory is as ours is: by default glibc returns each large tensor to the system.
var warmMemory = []string{"MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=100000000000", hugePages}

// withFolder runs f with a temporary folder that holds the peer's scripts.
func (s *suite) withFolder(f func() error) (err error) {
	if s.folder, err = os.MkdirTemp("", "bench"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(s.folder)) }()
	if err := os.CopyFS(s.folder, scripts); err != nil {
		return err
	}
	return f()
}

// script is a command that runs one of the scripts.
func (s *suite) script(python, name string, args ...string) *exec.Cmd {
	command := exec.Command(python, append([]string{filepath.Join(s.folder, "peer", name)}, args...)...)
	available := simd.Available()
	command.Env = append(os.Environ(), sameInstructions(s.dev.isa, available[len(available)-1].Name)...)
	command.Stderr = os.Stderr
	return command
}

// sameInstructions is the environment that holds PyTorch and its libraries to our instruction set, on a CPU whose best is given.
func sameInstructions(ours, best string) []string {
	switch {
	case ours == "avx512" && best != ours:
		return []string{"ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16", "MKL_ENABLE_INSTRUCTIONS=AVX512_E3", "OPENBLAS_CORETYPE=SkylakeX"}
	case ours == "avx512" || ours == "amx":
		return []string{"OPENBLAS_CORETYPE=SkylakeX"} // which it does not choose on every such CPU
	case ours == "avx2" && best != ours:
		return []string{"ATEN_CPU_CAPABILITY=avx2", "ONEDNN_MAX_CPU_ISA=AVX2", "MKL_ENABLE_INSTRUCTIONS=AVX2", "OPENBLAS_CORETYPE=Haswell"}
	default:
		return nil
	}
}
