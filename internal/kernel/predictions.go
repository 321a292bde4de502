package kernel

// Predictions describes the softmax that a cross-entropy takes of each kept row of a tile, which has all classes.
// It fills those of Class and Entropy that are present. They have one element for each row of the batch, in the
// type that the logits are computed in.
type Predictions struct {
	LossParams
	LossInputs
	// Class is 1 more than the likeliest, which is the lowest on a tie. It is 0 where the softmax is NaN.
	Class, Entropy Buffer
}

// PredictedClasses turns the Class of [Predictions] into Int32 indices, of which −1 is none.
type PredictedClasses struct{ Class, Indices Buffer }

func (c Predictions) dataType() Type      { return c.Logits.Type }
func (c PredictedClasses) dataType() Type { return c.Class.Type }
