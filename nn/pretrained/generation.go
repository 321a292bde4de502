package pretrained

import "slices"

// Generation is how a model's makers mean it to be sampled. A zero leaves a setting off.
type Generation struct {
	EndTokens         []int   // any of which ends a text
	Temperature       float64 // 0 takes the likeliest token
	TopK              int
	TopP, MinP        float64
	RepetitionPenalty float64
}

// Generation returns the settings of generation_config.json, with the end tokens of config.json too.
func (m *Model) Generation() Generation {
	if m == nil {
		return Generation{}
	}
	g := m.generation
	g.EndTokens = slices.Clone(g.EndTokens)
	return g
}

const defaultTopK = 50 // of transformers

// generationGiven is those settings as a file has them.
type generationGiven struct {
	EndTokens         oneOrMore[int] `json:"eos_token_id"`
	Sample            bool           `json:"do_sample"`
	Temperature       *float64       `json:"temperature"`
	TopK              *int           `json:"top_k"`
	TopP              float64        `json:"top_p"`
	MinP              float64        `json:"min_p"`
	RepetitionPenalty float64        `json:"repetition_penalty"`
}

func parseGeneration(s *settings, files map[string][]byte) (Generation, error) {
	given := s.generationGiven
	if text, found := files[generationFile]; found {
		given = generationGiven{TopK: new(defaultTopK)}
		if err := decodeConfig(text, &given); err != nil {
			return Generation{}, err
		}
	}
	var g Generation
	for _, id := range slices.Concat(given.EndTokens, s.EndTokens) {
		// A family's default may lie outside a small vocabulary.
		if id >= 0 && id < s.Vocabulary && !slices.Contains(g.EndTokens, id) {
			g.EndTokens = append(g.EndTokens, id)
		}
	}
	if given.RepetitionPenalty != 1 {
		g.RepetitionPenalty = given.RepetitionPenalty
	}
	if !given.Sample {
		return g, nil
	}
	g.Temperature, g.TopK, g.MinP = valueOr(given.Temperature, 1), max(valueOr(given.TopK, 0), 0), given.MinP
	if given.TopP < 1 {
		g.TopP = given.TopP
	}
	return g, nil
}
