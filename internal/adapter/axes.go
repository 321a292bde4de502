package adapter

import "slices"

// Axis is the line of several processes, along one axis of a mesh, on which this one lies.
type Axis struct {
	Stride, Size int // of their ranks
	// Sum adds up some numbers over the processes, in place. All must call it for the same op.
	Sum func(op string, values []float64) error
}

// Axes are in an order on which all processes agree, and none lies within another.
type Axes []*Axis

func (a *Axis) within(other *Axis) bool {
	return a.Stride%other.Stride == 0 && other.Stride*other.Size%(a.Stride*a.Size) == 0
}

// Cover reports whether a lies within one of the axes. It may come from another mesh.
func (s Axes) Cover(a *Axis) bool { return slices.ContainsFunc(s, a.within) }

// With returns the union.
func (s Axes) With(others ...*Axis) Axes {
	for _, a := range others {
		if !s.Cover(a) {
			s = append(s.Without(Axes{a}), a)
			slices.SortFunc(s, func(a, b *Axis) int { return a.Stride - b.Stride })
		}
	}
	return s
}

// Without returns the axes that others do not cover.
func (s Axes) Without(others Axes) Axes { return slices.DeleteFunc(slices.Clone(s), others.Cover) }

// Size is the number of processes that the axes span.
func (s Axes) Size() int {
	size := 1
	for _, a := range s {
		size *= a.Size
	}
	return size
}

// Sum adds up some numbers over those processes, in place.
func (s Axes) Sum(op string, values []float64) error {
	for _, a := range s {
		if err := a.Sum(op, values); err != nil {
			return err
		}
	}
	return nil
}
