package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/nn/generate"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

// session writes the model's text to out, and all else to notes.
type session struct {
	options
	words      *tokenizer.Tokenizer
	generator  *generate.Generator
	out, notes io.Writer
}

func run(ctx context.Context, o options, in io.Reader, out, notes io.Writer) (err error) {
	dev, err := device.Open(o.device, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	s := &session{options: o, out: out, notes: notes}
	if err := s.open(ctx, dev); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.generator.Close()) }()
	switch {
	case !o.chat:
		return s.complete(ctx)
	case o.prompt != "":
		return s.reply(ctx, s.newChat(), o.prompt)
	default:
		return s.converse(ctx, in)
	}
}

func (s *session) open(ctx context.Context, dev device.Device) error {
	model, err := pretrained.Load(ctx, s.model)
	if err != nil {
		return err
	}
	if s.words, err = tokenizer.Load(ctx, s.model); err != nil {
		return err
	}
	if s.chat && !s.words.HasTemplate() {
		return fmt.Errorf("%s has no chat template; leave out -chat, and give a -prompt to go on from", s.model)
	}
	s.request = s.over(generate.Defaults(model))
	s.request.StopTokens = s.words.EndTokens()
	if s.adapter != "" {
		if s.request.Adapter, err = model.LoadAdapter(ctx, s.adapter); err != nil {
			return err
		}
	}
	opts := []generate.Option{generate.WithTokenizer(s.words), generate.WithBatchSize(1)}
	if s.given["context"] {
		opts = append(opts, generate.WithContextLength(s.context))
	}
	if gpu := dev.GPU(); gpu != nil {
		opts = append(opts, generate.WithDevice(gpu))
	}
	s.generator, err = generate.New(model, opts...)
	return err
}

func (s *session) complete(ctx context.Context) error {
	prompt, err := s.words.Encode(s.prompt)
	if err != nil {
		return err
	}
	_, err = s.answer(ctx, prompt, s.prompt)
	return err
}

func (s *session) newChat() *tokenizer.Chat {
	if s.system == "" {
		return new(tokenizer.Chat)
	}
	return &tokenizer.Chat{Messages: []tokenizer.Message{{Role: "system", Content: s.system}}}
}

func (s *session) converse(ctx context.Context, in io.Reader) error {
	chat, lines := s.newChat(), bufio.NewScanner(transform.NewReader(in, unicode.BOMOverride(unicode.UTF8.NewDecoder())))
	lines.Buffer(nil, math.MaxInt)
	for {
		_, _ = fmt.Fprint(s.notes, "> ")
		if !lines.Scan() {
			_, _ = fmt.Fprintln(s.notes)
			return lines.Err()
		}
		if strings.TrimSpace(lines.Text()) == "" {
			continue
		}
		if err := s.reply(ctx, chat, lines.Text()); err != nil {
			return err
		}
	}
}

// reply adds a message and its answer to the chat. The generator finds the earlier turns in its cache.
func (s *session) reply(ctx context.Context, chat *tokenizer.Chat, message string) error {
	chat.Messages = append(chat.Messages, tokenizer.Message{Role: "user", Content: message})
	prompt, err := s.words.EncodePrompt(*chat)
	if err != nil {
		return err
	}
	answer, err := s.answer(ctx, prompt, "")
	chat.Messages = append(chat.Messages, tokenizer.Message{Role: "assistant", Content: answer})
	return err
}

// answer streams the text that follows a prompt, after a beginning. Ctrl-C cuts it short.
func (s *session) answer(ctx context.Context, prompt []int, beginning string) (string, error) {
	ctx, restore := interruptible(ctx)
	defer restore()
	r := s.request
	r.Prompt = prompt
	r.MaxTokens = min(r.MaxTokens, max(s.generator.ContextLength()-len(prompt), 1))
	var text strings.Builder
	speed := meter{start: time.Now(), prompt: len(prompt), reason: "interrupted"}
	for piece, err := range s.generator.Text(ctx, r) {
		if errors.Is(err, context.Canceled) {
			break
		}
		if err != nil {
			return "", err
		}
		speed.note(piece)
		if _, err := io.WriteString(s.out, beginning+piece.Text); err != nil {
			return "", err
		}
		beginning = ""
		text.WriteString(piece.Text)
	}
	_, _ = fmt.Fprintln(s.out)
	if r.Temperature > 0 {
		_, _ = fmt.Fprintf(s.notes, "[%v; seed %d]\n", speed, r.Seed)
	} else {
		_, _ = fmt.Fprintf(s.notes, "[%v]\n", speed)
	}
	return text.String(), nil
}
