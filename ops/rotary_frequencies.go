package ops

import (
	"cmp"
	"fmt"
	"math"

	"github.com/fusegrad/fusegrad/internal/op"
)

// maxRotaryDim is far above any head size. It keeps a mistaken one from exhausting memory.
const maxRotaryDim = 1 << 20

// PlainFrequencies returns base^(−2j/dim) for each j below dim/2: the frequencies of [Rotary], for [RotaryAt].
// dim is how many elements of a head are turned, and is even.
func PlainFrequencies(dim int, base float64) ([]float64, error) {
	return scaledFrequencies("ops.PlainFrequencies", dim, base, 1, nil, func(int, float64) float64 { return 0 })
}

// LinearFrequencies is [PlainFrequencies] divided by factor, for a context that many times as long.
func LinearFrequencies(dim int, base, factor float64) ([]float64, error) {
	return scaledFrequencies("ops.LinearFrequencies", dim, base, factor, nil, func(int, float64) float64 { return 1 })
}

// Llama3Scaling is the settings of [Llama3Frequencies]. Llama 3.1's are 8, 1, 4 and 8192.
type Llama3Scaling struct {
	Factor, LowFrequencyFactor, HighFrequencyFactor float64
	OriginalLength                                  int // the context that the model was first trained on
}

// Llama3Frequencies is [PlainFrequencies] with the slow ones divided by Factor: those that make fewer than LowFrequencyFactor
// turns in the original length. Those that make more than HighFrequencyFactor stay, and the rest are blended.
func Llama3Frequencies(dim int, base float64, s Llama3Scaling) ([]float64, error) {
	low, high := s.LowFrequencyFactor, s.HighFrequencyFactor
	err := cmp.Or(aboveZero("LowFrequencyFactor", low), aboveZero("OriginalLength", float64(s.OriginalLength)),
		op.Within("HighFrequencyFactor", high, low, math.MaxFloat32, "a finite number, LowFrequencyFactor or more"))
	return scaledFrequencies("ops.Llama3Frequencies", dim, base, s.Factor, err, func(_ int, frequency float64) float64 {
		turns := float64(s.OriginalLength) * frequency / (2 * math.Pi)
		if turns >= high {
			return 0
		}
		return min((high-turns)/(high-low), 1)
	})
}

// YaRNScaling is the settings of [YaRNFrequencies].
type YaRNScaling struct {
	Factor         float64
	OriginalLength int // the context that the model was first trained on
	// A pair that makes more than BetaFast turns in the original length keeps its frequency, and
	// one that makes fewer than BetaSlow is slowed by Factor. Zeros stand for 32 and 1.
	BetaFast, BetaSlow float64
	// NoTruncate leaves the ends of the blend between whole pairs, as gpt-oss does.
	NoTruncate bool
}

// YaRNFrequencies is [PlainFrequencies] as YaRN scales them. Use it with [WithAttentionFactor].
func YaRNFrequencies(dim int, base float64, s YaRNScaling) ([]float64, error) {
	fast, slow := cmp.Or(s.BetaFast, 32), cmp.Or(s.BetaSlow, 1)
	err := cmp.Or(aboveZero("BetaSlow", slow), aboveZero("OriginalLength", float64(s.OriginalLength)),
		op.Within("BetaFast", fast, slow, math.MaxFloat32, "a finite number, BetaSlow or more"),
		op.Within("base", base, math.Nextafter(1, 2), math.MaxFloat32, "a finite number above 1"))
	pairThatMakes := func(turns float64) float64 {
		return float64(dim) * math.Log(float64(s.OriginalLength)/(2*math.Pi*turns)) / (2 * math.Log(base))
	}
	first, last := pairThatMakes(fast), pairThatMakes(slow)
	if !s.NoTruncate {
		first, last = math.Floor(first), math.Ceil(last)
	}
	// The bound of dim − 1, though there are only dim/2 pairs, and the 0.001 are those of YaRN's own code, which models were trained with.
	first, last = max(first, 0), min(last, float64(dim-1))
	span := cmp.Or(last-first, 0.001)
	return scaledFrequencies("ops.YaRNFrequencies", dim, base, s.Factor, err, func(j int, _ float64) float64 {
		return min(max((float64(j)-first)/span, 0), 1)
	})
}

// YaRNAttentionFactor is the argument of [WithAttentionFactor] for a context that is factor times
// as long: 1 + 0.1·mscale·ln(factor), or 1 if it is no longer. The usual mscale is 1.
func YaRNAttentionFactor(factor, mscale float64) float64 {
	return 1 + 0.1*mscale*math.Log(max(factor, 1))
}

// scaledFrequencies blends each plain frequency with itself divided by factor. slowed gives the share of the latter.
// settingsErr is what the caller found wrong with its own settings.
func scaledFrequencies(name string, dim int, base, factor float64, settingsErr error, slowed func(j int, frequency float64) float64) ([]float64, error) {
	if dim < 2 || dim%2 != 0 || dim > maxRotaryDim {
		return nil, invalid(name, fmt.Errorf("dim is %d; want an even number from 2 to %d", dim, maxRotaryDim))
	}
	if err := cmp.Or(settingsErr, op.Within("base", base, 1, math.MaxFloat32, "a finite number, 1 or more"), aboveZero("the factor", factor)); err != nil {
		return nil, invalid(name, err)
	}
	frequencies := make([]float64, dim/2)
	for j := range frequencies {
		plain := math.Pow(base, -2*float64(j)/float64(dim))
		share := slowed(j, plain)
		frequencies[j] = (1-share)*plain + share*plain/factor
	}
	return frequencies, nil
}

func aboveZero(what string, v float64) error {
	return op.Within(what, v, math.SmallestNonzeroFloat32, math.MaxFloat32, "a finite number above 0")
}
