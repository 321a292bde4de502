package option

// Rotary is the settings of a rotation at given positions.
type Rotary struct {
	Interleaved bool
	Factor      float64
}
