package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEachLinkGetsTheNextTable(t *testing.T) {
	folder := t.TempDir()
	page := filepath.Join(folder, "page.md")
	require.NoError(t, os.WriteFile(page, []byte(`![Peers](peers.svg)

Some text.

| case | ms | Tortoise | Hare |
|---|---|---|---|
| uphill | 1 | 3.00× | **0.50×** |
| downhill | 2 | 20× | – |

![Sizes](sizes.svg)

| row length | narrow |
|---|---|
| 1 | 10% |
| 64 | 90% |
`), 0o600))
	require.NoError(t, drawPage(page))
	for name, words := range map[string][]string{"peers.svg": {"Tortoise", "Hare", "downhill", "0.5×"}, "sizes.svg": {"narrow", "row length"}} {
		picture, err := os.ReadFile(filepath.Join(folder, name))
		require.NoError(t, err)
		for _, word := range words {
			require.Contains(t, string(picture), word)
		}
	}
}
