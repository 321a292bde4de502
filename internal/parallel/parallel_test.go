package parallel

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPanicReachesTheCaller(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	for bad := range 20 {
		require.PanicsWithValue(t, bad, func() {
			For(20, func(task int) {
				if task == bad {
					panic(bad)
				}
			})
		})
	}
}
