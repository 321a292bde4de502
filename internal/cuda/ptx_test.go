package cuda

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// eachPTX visits every file of PTX, with the name of its source.
func eachPTX(t *testing.T, visit func(file, source, text string)) {
	files, err := ptx.ReadDir("kernels/ptx")
	require.NoError(t, err)
	for _, file := range files {
		text, err := readPTX(file.Name())
		require.NoError(t, err)
		visit(file.Name(), file.Name()[:strings.IndexAny(file.Name(), "-_")], string(text))
	}
}

// readWithIncludes adds a source to texts, and every file of ours that it includes.
func readWithIncludes(t *testing.T, name string, texts map[string]string) {
	text, err := os.ReadFile(filepath.Join("kernels", name))
	require.NoError(t, err)
	texts[name] = string(text)
	for _, include := range regexp.MustCompile(`(?m)^#include "(.*)"`).FindAllStringSubmatch(string(text), -1) {
		readWithIncludes(t, include[1], texts)
	}
}

func TestThePTXIsOfTheseSources(t *testing.T) {
	compiled := map[string]bool{}
	eachPTX(t, func(file, source, text string) {
		texts := map[string]string{}
		readWithIncludes(t, source+".cu", texts)
		hash := sha256.New()
		for _, name := range slices.Sorted(maps.Keys(texts)) {
			hash.Write([]byte(texts[name]))
		}
		recorded, _, _ := strings.Cut(text, "\n")
		require.Equal(t, fmt.Sprintf("// sources %x", hash.Sum(nil)), recorded, "%s is stale: run go generate ./internal/cuda", file)
		compiled[filepath.Join("kernels", source+".cu")] = true
	})
	sources, err := filepath.Glob("kernels/*.cu")
	require.NoError(t, err)
	require.ElementsMatch(t, sources, slices.Collect(maps.Keys(compiled)))
}

func TestAKernelIsLoadedAloneAndWhole(t *testing.T) {
	entry := regexp.MustCompile(`\.entry (\w+)\(`)
	eachPTX(t, func(file, _, text string) {
		if !strings.Contains(file, "_float16") && !strings.Contains(file, "_float64") {
			return
		}
		for _, k := range entry.FindAllStringSubmatch(text, -1) {
			alone := string(onlyKernel([]byte(text), k[1]))
			require.Equal(t, 1, strings.Count(alone, ".entry "), "%s in %s", k[1], file)
			require.Equal(t, 1, strings.Count(alone, k[0]), "%s in %s", k[1], file)
			require.Equal(t, strings.Count(alone, "{"), strings.Count(alone, "}"), "%s in %s", k[1], file)
			require.Equal(t, strings.Count(text, "\n.func "), strings.Count(alone, "\n.func "), "%s in %s", k[1], file)
		}
	})
}

// mirroredSizes gives, for each CUDA file, the sizes in Go of the structs that it marks MIRRORED.
func mirroredSizes(t *testing.T) map[string][]int {
	text, err := os.ReadFile("arguments.go")
	require.NoError(t, err)
	withoutImports := strings.NewReplacer(`import "structs"`, "", "structs.HostLayout", "struct{}").Replace(string(text))
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "", withoutImports, parser.ParseComments)
	require.NoError(t, err)
	checked, err := new(types.Config).Check("cuda", files, []*ast.File{file}, nil)
	require.NoError(t, err)
	sizes := map[string][]int{}
	for _, declaration := range file.Decls {
		if d, ok := declaration.(*ast.GenDecl); ok && d.Tok == token.TYPE {
			source := strings.TrimSuffix(strings.TrimPrefix(d.Doc.Text(), "From "), ".\n")
			mirrored := checked.Scope().Lookup(d.Specs[0].(*ast.TypeSpec).Name.Name).Type()
			sizes[source] = append(sizes[source], int(types.SizesFor("gc", "amd64").Sizeof(mirrored)))
		}
	}
	return sizes
}

func TestEachKernelTakesOneMirroredStruct(t *testing.T) {
	sizes := mirroredSizes(t)
	entry := regexp.MustCompile(`\.entry (\w+)\(\s*\.param \.align (\d+) \.b8 \w+\[(\d+)\]`)
	eachPTX(t, func(file, source, text string) {
		texts := map[string]string{}
		readWithIncludes(t, source+".cu", texts)
		kernels := entry.FindAllStringSubmatch(text, -1)
		require.Len(t, kernels, strings.Count(text, ".entry "))
		for _, k := range kernels {
			alignment, alignmentErr := strconv.Atoi(k[2])
			size, sizeErr := strconv.Atoi(k[3])
			require.NoError(t, cmp.Or(alignmentErr, sizeErr))
			var inGo []int
			for name := range texts {
				for _, bytes := range sizes[name] {
					inGo = append(inGo, kernel.RoundUp(bytes, alignment))
				}
			}
			require.Contains(t, inGo, size, "%s in %s", k[1], file)
			require.LessOrEqual(t, size, int(unsafe.Sizeof(launchArgs{}.words)))
		}
	})
}

func TestASegmentBackEndThatTheCardLacksIsAnError(t *testing.T) {
	product := segmentProduct{k: 64, n: 64, c: kernel.Buffer{Type: kernel.Float16}}
	for major, want := range map[int][3]string{7: {"segments"}, 8: {"sm80", "sm80"}, 9: {"sm90", "sm80", "sm90"}, 10: {"sm80", "sm80"}} {
		for i, generation := range []int{0, 8, 9} {
			product.Generation = generation
			got, err := limits{computeMajor: major}.tilingFor(product)
			require.Equal(t, want[i], got.source)
			if want[i] == "" {
				require.EqualError(t, err, fmt.Sprintf("the sm%d0 back end cannot run on a GPU of compute capability %d", generation, major))
			}
		}
	}
}

func TestFlashPlansAreThoseOfTheSources(t *testing.T) {
	for _, p := range flashPlans {
		text, err := os.ReadFile(fmt.Sprintf("kernels/%s.cu", p.source))
		require.NoError(t, err)
		sections := regexp.MustCompile(`(?m)^#(if|else).*$`).Split(string(text), -1)
		section, also := sections[len(sections)-1], "_TOO"
		if len(sections) > 1 && (p.pipelined || p.width == 64) {
			section = sections[1]
		}
		if p.pipelined {
			also = ""
		}
		for _, s := range append(p.keyGrads, p.forward, p.queryGrad) {
			require.Regexp(t, fmt.Sprintf(`FLASH%s\(%s, [a-zA-Z |]+, %d, %d\)`, also, s.name, s.groups, s.stages), section)
		}
	}
}
