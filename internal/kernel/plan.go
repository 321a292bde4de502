package kernel

// Plan is a way to take a softmax's statistics along lines. Package ops documents each.
type Plan int

// The plans.
const (
	Auto Plan = iota
	OnePass
	Online
	Split
	Across
	ThreePass
)

// Planning is the user's say in the choice of a plan.
type Planning struct {
	Force   Plan
	Offline bool // never keep a running maximum
}

// Problem is all that a back end chooses a plan by.
type Problem struct {
	Lines
	Type   Type
	Writes bool // a result for every element, not just for every line
	Masked bool
	Loss   bool
}

// Allows reports whether p can be forced.
func (s Problem) Allows(p Plan) bool {
	switch p {
	case Auto:
		return true
	case Across:
		return !s.Masked && !s.Loss
	case OnePass, Online, Split, ThreePass:
		return s.Inner == 1
	default:
		return false
	}
}
