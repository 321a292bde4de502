package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGeneratedFilesAreCurrent(t *testing.T) {
	files, err := generate("..")
	require.NoError(t, err)
	require.Len(t, files, len(sharedEnums)+1)
	for path, want := range files {
		got, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, string(want), string(got), "%s is stale: run go generate ./internal/cuda", path)
	}
}

func TestFieldsKeepTheirOrderAndWidth(t *testing.T) {
	got, err := goDeclarations([]source{{"a.cu", `
MIRRORED constexpr int most = 3; // of them
MIRRORED enum Side {
  left, // first; or not
  right,
};
struct Private {
  int narrow;
};
MIRRORED struct SomeArgs {
  i64 type, sizes[most];
  INLINE i64 first() const { return sizes[0]; }
  const Compute<Stored> *x,
      *y;
  INLINE i64 sum() const {
    for (;;) {
    }
  }
  double scale;
  Indices ids;
};`}})
	require.NoError(t, err)
	require.Equal(t, "// From a.cu. const most = 3 // From a.cu. const ( left = iota right ) // From a.cu. "+
		"type someArgs struct { _ structs.HostLayout typ int64 sizes [most]int64 x uint64 y uint64 scale float64 ids indices }",
		strings.Join(strings.Fields(strings.TrimPrefix(string(got), goPreamble)), " "))
}

func TestWhatCannotBeMirroredIsAnError(t *testing.T) {
	for text, want := range map[string]string{
		"MIRRORED struct A {\n  int n;\n};":                 "a.cu: struct A: n has type int",
		"MIRRORED struct A {\n  i64 n = 1;\n};":             `a.cu: struct A: cannot read "i64 n = 1"`,
		"MIRRORED struct A {\n  i64 n;\n  TensorMap m;\n};": "tensor maps must come first",
		"MIRRORED enum E {\n  a = 2,\n};":                   "a.cu: cannot mirror",
		"MIRRORED constexpr int n = 2 * m;":                 "a.cu: cannot mirror",
	} {
		_, err := goDeclarations([]source{{"a.cu", text}})
		require.ErrorContains(t, err, want)
	}
}
