package cuda

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestTune(t *testing.T) {
	withNormRig(t, func(r normRig) {
		const n = 1 << 26
		seed := r.normal(kernel.BFloat16, 1<<20)
		var big [6]kernel.Buffer
		for i := range big {
			big[i], _ = r.d.Alloc(kernel.BFloat16, n)
			for at := 0; at < n; at += seed.Len {
				r.run(kernel.Copy{Src: seed, Dst: big[i].Slice(at, seed.Len)})
			}
		}
		var small [5]kernel.Buffer
		for i := range small {
			small[i] = r.normal(kernel.Float32, 8192)
		}
		time := func(m int, call func(b func(i int) kernel.Buffer) kernel.Call) float64 {
			var tasks []kernel.Task
			for k := range 9 {
				c := call(func(i int) kernel.Buffer { return big[i].Slice(k%(n/m)*m, m) })
				tasks = append(tasks, func() error { return r.d.Run("", c) })
			}
			tasks[0]()
			for range 3 {
				r.run(kernel.Copy{Src: big[0], Dst: big[5]})
			}
			ts, err := r.d.TimeEach(tasks)
			if err != nil {
				t.Fatal(err)
			}
			slices.Sort(ts)
			return ts[4].Seconds() * 1e6
		}
		for _, s := range [][2]int{{65536, 1024}, {16384, 768}, {32768, 2048}, {16384, 4096}, {8192, 8192}, {131072, 512}, {262144, 256}, {40000, 1600}, {20000, 3072}, {12000, 5120}, {50000, 1280}, {512, 1024}} {
			w, m := s[1], s[0]*s[1]
			fmt.Printf("== %v copy %.1f\n", s, time(m, func(b func(int) kernel.Buffer) kernel.Call { return kernel.Copy{Src: b(0), Dst: b(1)} }))
			norm := func(b func(int) kernel.Buffer, mode int) kernel.NormGrad {
				c := kernel.NormGrad{Norm: kernel.Norm{Width: w, Centred: mode > 0, Epsilon: 1e-5, X: b(0), Y: b(1), Gain: small[0].Slice(0, w)}, DY: b(2), DX: b(3), DGain: small[2].Slice(0, w)}
				if mode > 0 {
					c.Bias, c.DBias = small[1].Slice(0, w), small[3].Slice(0, w)
				}
				if mode > 1 {
					c.Addends, c.Residual, c.DXSum = [2]kernel.Buffer{b(2), b(4)}, b(4), small[4].Slice(0, w)
				}
				return c
			}
			three := func(back bool) (text string) {
				for mode := range 3 {
					text += fmt.Sprintf(" %5.1f", time(m, func(b func(int) kernel.Buffer) kernel.Call {
						if back {
							return norm(b, mode)
						}
						return norm(b, mode).Norm
					}))
				}
				return text
			}
			tune.general = 1
			fmt.Println("general fwd", three(false), "bwd", three(true))
			tune.general = 0
			for tune.vectors = 1; tune.vectors <= 4; tune.vectors++ {
				sh, ok := shareRow(w, [...]int{1, 2, 3, 4}, big[0])
				if !ok || sh.team*sh.vectors*8 > w*14/10 {
					continue
				}
				fmt.Print("V", tune.vectors, " fwd", three(false))
				fmt.Print(" bwd", three(true))
				fmt.Println()
			}
			tune.vectors = 0
		}
	})
}

func init() { fmt.Sscan(os.Getenv("V"), &tune.vectors) }
