package cuda

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestNCCLItselfEndsByEitherWay(t *testing.T) {
	for name, cause := range map[string]error{"finalize and destroy": nil, "abort": errors.New("a pretended failure")} {
		t.Run(name, func(t *testing.T) {
			d, err := Open(0)
			if errors.Is(err, ErrNoDevice) {
				t.Skip("skipping a GPU test:", err)
			}
			require.NoError(t, err)
			if err := d.CanLink(); err != nil {
				require.NoError(t, d.Close())
				t.Skip("skipping a test that needs NCCL:", err)
			}
			require.NoError(t, d.Use(func() error {
				b, err := d.Alloc(kernel.Float32, 1<<20)
				require.NoError(t, err)
				require.NoError(t, d.Run("", kernel.Fill{Dst: b, Value: 3}))
				host := kernel.NewHost(b.Type, b.Len)
				for range 2 {
					id, err := d.NewLinkID()
					require.NoError(t, err)
					link, err := d.Join(id, 0, 1)
					require.NoError(t, err)
					require.NoError(t, link.AllReduce(b, false))
					require.NoError(t, d.Download(host, b))
					require.Equal(t, 3.0, host.Float(b.Len-1))
					require.NoError(t, link.AllReduce(b, true))
				}
				if cause != nil {
					require.EqualError(t, d.links.abort(cause), cause.Error())
				}
				return nil
			}))
			require.ErrorIs(t, d.LinkErr(), cause)
			require.ErrorIs(t, d.Close(), cause)
		})
	}
}
