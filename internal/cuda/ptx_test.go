package cuda

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"math/bits"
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

func TestArgumentsAreAsLargeAsTheKernelsExpect(t *testing.T) {
	byKernel := map[string]uintptr{
		"schedule": unsafe.Sizeof(scheduleArgs{}), "stridedCopy": unsafe.Sizeof(stridedArgs{}),
		"rotateSingly": unsafe.Sizeof(rotateArgs{}), "rotateVectors": unsafe.Sizeof(rotateArgs{}), "sumSquares": unsafe.Sizeof(squaresArgs{}),
		"sumParts": unsafe.Sizeof(sumPartsArgs{}),
	}
	bySource := map[string]uintptr{
		"adamw": unsafe.Sizeof(adamWStepArgs{}),
		"lines": unsafe.Sizeof(linesArgs{}), "crossentropy": unsafe.Sizeof(lossArgs{}), "divergence": unsafe.Sizeof(divergenceArgs{}),
		"segments": unsafe.Sizeof(segmentArgs{}), "sm80": unsafe.Sizeof(segmentArgs{}), "sm90": unsafe.Sizeof(hopperArgs{}), "route": unsafe.Sizeof(routeArgs{}),
		"attention": unsafe.Sizeof(attentionArgs{}), "flash80": unsafe.Sizeof(flashArgs{}), "flash90": unsafe.Sizeof(flashArgs{}),
		"norm": unsafe.Sizeof(normArgs{}), "normregisters": unsafe.Sizeof(normArgs{}),
		"masked": unsafe.Sizeof(maskedArgs{}), "elementwise": unsafe.Sizeof(mapArgs{}), "layout": unsafe.Sizeof(gatherArgs{}),
	}
	entry := regexp.MustCompile(`\.entry (\w+)\(\s*\.param \.align (\d+) \.b8 \w+\[(\d+)\]`)
	eachPTX(t, func(file, source, text string) {
		kernels := entry.FindAllStringSubmatch(text, -1)
		require.Len(t, kernels, strings.Count(text, ".entry "))
		for _, k := range kernels {
			want := cmp.Or(byKernel[k[1]], bySource[source])
			alignment, err := strconv.Atoi(k[2])
			require.NoError(t, err)
			require.Equal(t, k[3], strconv.Itoa(kernel.CeilDiv(int(want), alignment)*alignment), "%s in %s", k[1], file)
			require.LessOrEqual(t, want, unsafe.Sizeof(launchArgs{}.words))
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
		text, err := os.ReadFile(fmt.Sprintf("kernels/flash%d0.cu", p.generation))
		require.NoError(t, err)
		sections := regexp.MustCompile(`(?m)^#(if|elif|else).*$`).Split(string(text), -1)
		section := sections[min(bits.Len(uint(p.width/64)), len(sections)-1)]
		for _, s := range append(p.keyGrads, p.forward, p.queryGrad) {
			require.Regexp(t, fmt.Sprintf(`FLASH\(%s, [a-zA-Z |]+, %d, %d, %d,`, s.name, s.groups, s.step, s.stages), section)
		}
	}
}
