package simd

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
)

// CapVariable is the environment variable that names the best instruction set to use.
const CapVariable = "FUSEGRAD_CPU"

// ranking lists the instruction sets, slowest first.
var ranking = []string{"portable", "neon", "avx2", "avx512", "amx"}

// ISA is the kernels of one instruction set.
type ISA struct {
	Name    string
	Float32 *Set[float32]
	Float64 *Set[float64]
	Codecs  *Codecs
}

// Available lists the instruction sets that this CPU and build can run, slowest first.
var Available = sync.OnceValue(func() []ISA {
	single, double := portableSet[float32](), portableSet[float64]()
	return append([]ISA{{ranking[0], &single, &double, &PortableCodecs}}, accelerated()...)
})

// Best is the fastest available instruction set that CapVariable allows.
var Best = sync.OnceValues(func() (ISA, error) { return bestUpTo(os.Getenv(CapVariable)) })

func bestUpTo(limit string) (ISA, error) {
	rank := len(ranking)
	if limit != "" {
		rank = slices.Index(ranking, strings.ToLower(limit))
		if rank < 0 {
			return ISA{}, fmt.Errorf("%s is %q; want one of %s", CapVariable, limit, strings.Join(ranking, ", "))
		}
	}
	var best ISA
	for _, isa := range Available() {
		if slices.Index(ranking, isa.Name) <= rank {
			best = isa
		}
	}
	return best, nil
}
