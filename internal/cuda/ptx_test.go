package cuda

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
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
	byKernel := map[string]uintptr{"adamW": unsafe.Sizeof(adamWArgs{}), "stridedCopy": unsafe.Sizeof(stridedArgs{})}
	bySource := map[string]uintptr{
		"lines": unsafe.Sizeof(linesArgs{}), "crossentropy": unsafe.Sizeof(lossArgs{}),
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
			if source, _, _ := strings.Cut(file.Name(), "_"); !ok {
				want = bySource[source]
			}
			require.Equal(t, k[2], strconv.Itoa(int(want)), "%s in %s", k[1], file.Name())
			require.LessOrEqual(t, want, unsafe.Sizeof(launchArgs{}.words))
		}
	}
}
