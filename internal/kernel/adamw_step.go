package kernel

// AdamWStep is [AdamW] on many tensors, which have one type and the same Beta1, Beta2, Epsilon and GradScale.
// Its pointer is the call. A device changes nothing if a fault waits for the next Sync.
type AdamWStep struct {
	Tensors []AdamWTensor
	// ClipNorm, unless it is 0, replaces GradScale by the ClipFactor of the gradients.
	// If their length is not finite, nothing changes.
	ClipNorm float64
	// Length is one Float64 in host memory. Under a ClipNorm, it has that length after the next Sync.
	Length Buffer
}

// AdamWTensor is one tensor's part of a step. If W is Float32, G may be of a half type.
type AdamWTensor struct {
	AdamW
	Half Buffer // optional: receives the new W, which must be Float32, as Cast rounds it
}

// ClipFactor is what to multiply gradients of some length by, as PyTorch's clip_grad_norm_ has it.
func ClipFactor(clipNorm, length float64) float64 { return min(clipNorm/(length+1e-6), 1) }

func (c *AdamWStep) dataType() Type { return c.Tensors[0].W.Type }
