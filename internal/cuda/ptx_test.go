package cuda

import (
	"crypto/sha256"
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestThePTXIsOfTheseSources(t *testing.T) {
	recorded, err := os.ReadFile("kernels/ptx/sources.sha256")
	require.NoError(t, err)
	sources, err := filepath.Glob("kernels/*.cu*")
	require.NoError(t, err)
	var sums []string
	for _, path := range sources {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		sums = append(sums, fmt.Sprintf("%x  %s", sha256.Sum256(text), filepath.Base(path)))
	}
	require.ElementsMatch(t, sums, strings.Split(strings.TrimSpace(string(recorded)), "\n"), "run kernels/build.sh")
}

func TestArgumentsAreAsLargeAsTheKernelsExpect(t *testing.T) {
	byKernel := map[string]uintptr{
		"adamW": unsafe.Sizeof(adamWArgs{}), "schedule": unsafe.Sizeof(scheduleArgs{}), "stridedCopy": unsafe.Sizeof(stridedArgs{}),
		"rotateSingly": unsafe.Sizeof(rotateArgs{}), "rotateVectors": unsafe.Sizeof(rotateArgs{}), "sumSquares": unsafe.Sizeof(squaresArgs{}),
	}
	bySource := map[string]uintptr{
		"lines": unsafe.Sizeof(linesArgs{}), "crossentropy": unsafe.Sizeof(lossArgs{}), "divergence": unsafe.Sizeof(divergenceArgs{}),
		"segments": unsafe.Sizeof(segmentArgs{}), "sm80": unsafe.Sizeof(segmentArgs{}), "sm90": unsafe.Sizeof(hopperArgs{}), "route": unsafe.Sizeof(routeArgs{}),
		"attention": unsafe.Sizeof(attentionArgs{}), "flash80": unsafe.Sizeof(flashArgs{}), "flash90": unsafe.Sizeof(flashArgs{}), "block": unsafe.Sizeof(normArgs{}),
		"masked": unsafe.Sizeof(maskedArgs{}), "elementwise": unsafe.Sizeof(mapArgs{}), "layout": unsafe.Sizeof(gatherArgs{}),
	}
	entry := regexp.MustCompile(`\.entry (\w+)\(\s*\.param \.align \d+ \.b8 \w+\[(\d+)\]`)
	files, err := ptx.ReadDir("kernels/ptx")
	require.NoError(t, err)
	for _, file := range files {
		text, err := ptx.ReadFile("kernels/ptx/" + file.Name())
		require.NoError(t, err)
		kernels := entry.FindAllStringSubmatch(string(text), -1)
		require.Len(t, kernels, strings.Count(string(text), ".entry "))
		for _, k := range kernels {
			want, ok := byKernel[k[1]]
			if source, _, _ := strings.Cut(strings.ReplaceAll(file.Name(), "-", "_"), "_"); !ok {
				want = bySource[source]
			}
			require.Equal(t, k[2], strconv.Itoa(int(want)), "%s in %s", k[1], file.Name())
			require.LessOrEqual(t, want, unsafe.Sizeof(launchArgs{}.words))
		}
	}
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
