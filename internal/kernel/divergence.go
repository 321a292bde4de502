package kernel

// Divergence is KL(p ‖ q) of each row, where p and q are the softmaxes of Scale·Teacher
// and Scale·Student, and Scale is positive. It fills those of Loss and Grad that are present.
type Divergence struct {
	Lines
	Scale                  float64
	Student, Teacher, Loss Buffer
	// Grad, which may be Student, is for the upstream gradient Factor·Upstream.
	// That has one element for each row, or one for all, or is absent.
	Grad, Upstream Buffer
	Factor         float64
	OfTeacher      bool
}

func (c Divergence) dataType() Type { return c.Student.Type }
