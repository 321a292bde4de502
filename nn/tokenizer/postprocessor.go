package tokenizer

import (
	"errors"
	"fmt"
	"slices"
)

// surroundingTokens returns the ids that a post-processor puts before and after a text.
func surroundingTokens(file *step, size int) (before, after []int, err error) {
	steps, err := file.flatten()
	if err != nil {
		return nil, nil, err
	}
	for _, s := range steps {
		if s.Type == "ByteLevel" { // it changes offsets only
			continue
		}
		if s.Type != "TemplateProcessing" {
			return nil, nil, unsupported("type %q", s.Type)
		}
		sides, err := s.templateSides(size)
		if err != nil {
			return nil, nil, err
		}
		before, after = slices.Concat(sides[0], before), slices.Concat(after, sides[1])
	}
	return before, after, nil
}

// templateSides returns the ids on each side of the text in the template for one text.
func (s *step) templateSides(size int) ([][]int, error) {
	sides := [][]int{nil}
	for _, item := range s.Single {
		if item.SpecialToken == nil {
			sides = append(sides, nil)
			continue
		}
		name := item.SpecialToken.ID
		token, ok := s.SpecialTokens[name]
		if !ok || slices.ContainsFunc(token.IDs, func(id int) bool { return id < 0 || id >= size }) {
			return nil, fmt.Errorf("the special token %q has no id in [0, %d)", name, size)
		}
		last := len(sides) - 1
		sides[last] = append(sides[last], token.IDs...)
		if len(sides[last]) > maxSteps {
			return nil, fmt.Errorf("it adds more than %d tokens", maxSteps)
		}
	}
	if len(sides) != 2 {
		return nil, errors.New("the template must hold the text once")
	}
	return sides, nil
}
