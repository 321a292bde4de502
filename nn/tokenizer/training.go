package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fusegrad/fusegrad/internal/jinja"
)

// An Example is a text to train on.
type Example struct {
	IDs   []int
	Train []bool // for each id, whether the model should learn to write it
}

func (e *Example) add(train bool, ids ...int) {
	for _, id := range ids {
		e.IDs, e.Train = append(e.IDs, id), append(e.Train, train)
	}
}

// ChatExample encodes a conversation, and trains on each answer and its end token, but not on its header.
// It follows the template's generation marks. Where there are none, it finds the answers by how the text
// changes with each message. The tokenizer's end token is added to an answer that the template gives none.
func (t *Tokenizer) ChatExample(chat Chat) (Example, error) {
	example, err := t.chatExample(chat)
	if err != nil {
		return Example{}, fmt.Errorf("tokenizer.ChatExample: %w", err)
	}
	return example, nil
}

func (t *Tokenizer) chatExample(chat Chat) (example Example, err error) {
	c, err := t.newConversation(chat)
	if err != nil {
		return example, err
	}
	output, err := c.render(c.messages, false)
	if err != nil {
		return example, err
	}
	tokens, err := t.tokensOf(output.Text)
	if err != nil {
		return example, err
	}
	answers := markedAnswers(output)
	if answers == nil {
		if answers, err = c.findAnswers(output.Text); err != nil {
			return example, err
		}
	}
	for _, a := range answers {
		tokens = example.take(tokens, false, func(next token) bool { return int(next.last) < a.From })
		if len(tokens) > 0 && int(tokens[0].first) > a.To { // it shares a turn with the answer before
			continue
		}
		end, found := t.endOf(a, tokens)
		if a.marked {
			end, found = t.endOfMarked(a, output.Text, tokens), true
		}
		tokens = example.take(tokens, true, func(next token) bool { return int(next.first) < end })
		if !found {
			if err := t.addEnd(&example); err != nil {
				return example, err
			}
		}
	}
	example.take(tokens, false, func(token) bool { return true })
	return example, nil
}

// CompletionExample encodes a prompt and its completion as one text, with the tokens that Encode puts first.
// It trains on the completion and on an end token after it. With an empty prompt, that is all of the text.
func (t *Tokenizer) CompletionExample(prompt, completion string) (example Example, err error) {
	tokens, err := t.tokensOf(prompt + completion)
	if err != nil {
		return Example{}, fmt.Errorf("tokenizer.CompletionExample: %w", err)
	}
	if len(tokens) == 0 || !slices.Contains(t.before, int(tokens[0].id)) { // unless the text writes it out
		example.add(false, t.before...)
	}
	tokens = example.take(tokens, false, func(next token) bool { return int(next.last) < len(prompt) })
	example.take(tokens, true, func(token) bool { return true })
	if len(tokens) > 0 && t.isEnd(tokens[len(tokens)-1]) {
		return example, nil
	}
	if err := t.addEnd(&example); err != nil {
		return Example{}, fmt.Errorf("tokenizer.CompletionExample: %w", err)
	}
	return example, nil
}

func (t *Tokenizer) tokensOf(text string) (tokens []token, err error) {
	err = t.encode(text, func(found token) { tokens = append(tokens, found) })
	return tokens, err
}

// take adds the first tokens while they are wanted, and returns the rest.
func (e *Example) take(tokens []token, train bool, wanted func(token) bool) []token {
	for ; len(tokens) > 0 && wanted(tokens[0]); tokens = tokens[1:] {
		e.add(train, int(tokens[0].id))
	}
	return tokens
}

func (t *Tokenizer) isEnd(found token) bool { return slices.Contains(t.settings.ends, int(found.id)) }

func (t *Tokenizer) addEnd(example *Example) error {
	if len(t.settings.ends) == 0 {
		return errors.New("the model names no end token: set eos_token in its tokenizer_config.json")
	}
	example.add(true, t.settings.ends[0])
	return nil
}

// markedAnswers returns the generation blocks, with those that touch as one.
func markedAnswers(output jinja.Output) (answers []answer) {
	for _, block := range output.Generated {
		last := len(answers) - 1
		switch {
		case block.From == block.To:
		case last >= 0 && block.From <= answers[last].To:
			answers[last].From, answers[last].To = min(answers[last].From, block.From), block.To
		default:
			answers = append(answers, answer{Span: block, marked: true})
		}
	}
	return answers
}

// endOfMarked returns the end of a generation block, or of the end token right after it if the block has none.
func (t *Tokenizer) endOfMarked(a answer, text string, tokens []token) int {
	const space = " \n"
	lastByte := len(strings.TrimRight(text[:a.To], space)) - 1
	nextByte := len(text) - len(strings.TrimLeft(text[a.To:], space))
	for _, next := range tokens {
		special := t.IsSpecial(int(next.id))
		switch {
		case int(next.first) > nextByte || (special && int(next.last) == lastByte):
			return a.To
		case special && int(next.first) == nextByte:
			return int(next.last) + 1
		}
	}
	return a.To
}

// endOf returns where an answer's end token stops, given the tokens from its start on. If it has none,
// endOf returns the end of its text.
func (t *Tokenizer) endOf(a answer, tokens []token) (end int, found bool) {
	end = a.To
	if a.callsTools { // the arguments come after a.To
		end = a.limit
	}
	for _, next := range tokens {
		switch {
		case int(next.first) >= a.limit:
			return end, found
		case int(next.first) < a.To || !t.IsSpecial(int(next.id)):
		case t.isEnd(next) || !a.callsTools:
			return int(next.last) + 1, true
		case !found: // unless a true end token follows, since a tool call has special tokens of its own
			end, found = int(next.last)+1, true
		}
	}
	return end, found
}
