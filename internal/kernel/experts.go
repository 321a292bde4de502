package kernel

// GatedExperts sets each token's row of Y to the sum, over its pairs and in an order that no other token affects, of
//
//	Weights[pair] · Down[e]·(silu(Gate[e]·x) · Up[e]·x)
//
// Slot, Token and Load are those of a Route. GateUp and Down may be of a half type where X and Y are float32.
// Where those are of a half type, a back end may round what passes from one product to the next.
type GatedExperts struct {
	Tokens, Width, Hidden int
	X, Y                  Buffer // Tokens × Width
	GateUp                Buffer // for each expert 2·Hidden × Width: the rows of Gate, then those of Up
	Down                  Buffer // for each expert Width × Hidden
	Weights               Buffer // for each pair, in the type that X is computed in
	Slot, Token, Load     Buffer
	Saved                 Buffer // receives GateUp[e]·x for each slot, in the type of X
}

// Segments cuts the slots into a run for each expert.
func (c GatedExperts) Segments() Segments {
	return Segments{Rows: c.Token.Len, Weights: c.Load.Len, Bounds: c.Load}
}

// GatedExpertsGrad is the backward pass of GatedExperts, of which it does not read Y. A gradient that is absent is not computed.
type GatedExpertsGrad struct {
	GatedExperts
	DY, DX, DGateUp, DDown, DWeights Buffer
}

// ExpertLoad counts the pairs of each expert into Load, but not those of the tokens
// whose byte of Padding is set. Expert is that of a Route.
type ExpertLoad struct{ Expert, Padding, Load Buffer }

// MeanWeights sets each element of Y to 0 if its byte of Padding is set, and otherwise to one over
// the number of those that are not. Padding is optional. Y is float32 or float64.
type MeanWeights struct{ Padding, Y Buffer }

func (c GatedExperts) dataType() Type { return c.X.Type }
func (c ExpertLoad) dataType() Type   { return c.Load.Type }
func (c MeanWeights) dataType() Type  { return c.Y.Type }

// flops counts so many products of each slot with a matrix of Width × Hidden.
func (c GatedExperts) flops(products int) float64 {
	return productFlops(products, c.Token.Len, c.Width, c.Hidden)
}

func (c GatedExpertsGrad) products() int {
	products := 1
	for _, gradient := range []Buffer{c.DX, c.DGateUp} {
		if gradient.Present() {
			products += 2
		}
	}
	if c.DDown.Present() {
		products++
	}
	return products
}
