package generate_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"sync"

	"github.com/fusegrad/fusegrad/nn/generate"
	"github.com/fusegrad/fusegrad/nn/pretrained"
	"github.com/fusegrad/fusegrad/nn/tokenizer"
	"github.com/fusegrad/fusegrad/ops/cuda"
	"github.com/fusegrad/fusegrad/ops/half"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// tinyModel stands in for pretrained.Load(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct").
func tinyModel() *pretrained.Model {
	return must(pretrained.Load(context.Background(), "../pretrained/testdata/tiny", pretrained.WithRandomWeights(1)))
}

func Example() {
	g := must(generate.New(tinyModel()))
	for token, err := range g.Tokens(context.Background(), generate.Request{Prompt: []int{5, 6, 7}, MaxTokens: 4, Temperature: 0.8, Seed: 1}) {
		fmt.Print(must(token, err), " ")
	}
	fmt.Println(g.Close())
	// Output: 38 32 39 19 <nil>
}

func ExampleGenerator_Text() {
	ctx, model := context.Background(), tinyModel()
	tok := must(tokenizer.Load(ctx, "../tokenizer/testdata/pieces")) // as a rule, from the model's own folder or name
	g := must(generate.New(model, generate.WithTokenizer(tok)))

	request := generate.Defaults(model)
	request.Prompt, request.MaxTokens, request.Stop = must(tok.Encode("ab")), 3, []string{"\n"}
	var text string
	for piece, err := range g.Text(ctx, request) {
		text += must(piece, err).Text
		if piece.Reason != "" {
			fmt.Println("ended by", piece.Reason)
		}
	}
	fmt.Println(g.Close())
	// Output:
	// ended by length
	// <nil>
}

// Requests from several goroutines share steps, each with an adapter of its own or none.
func ExampleGenerator_Tokens() {
	model := tinyModel()
	g := must(generate.New(model,
		generate.WithBatchSize(8), generate.WithContextLength(32), generate.WithCacheSize(512), generate.WithCacheDtype(half.BFloat16)))

	adapters := []*pretrained.Adapter{nil, must(model.NewAdapter(pretrained.AdapterConfig{}))}
	answers := make([][]int, len(adapters))
	var users sync.WaitGroup
	for i, adapter := range adapters {
		users.Go(func() {
			for token, err := range g.Tokens(context.Background(), generate.Request{Prompt: []int{5, 6, 7}, Adapter: adapter, IgnoreEnd: true}) {
				answers[i] = append(answers[i], must(token, err))
			}
		})
	}
	users.Wait()
	fmt.Println(len(answers[0]), "of", g.ContextLength(), slices.Equal(answers[0], answers[1]), g.Close()) // a new adapter changes nothing
	// Output: 29 of 32 true <nil>
}

// The generator runs on a GPU if there is one, and otherwise on the CPU.
func ExampleWithDevice() {
	var opts []generate.Option
	device, err := cuda.Open(0)
	if !errors.Is(err, cuda.ErrNoDevice) {
		opts = append(opts, generate.WithDevice(must(device, err)))
		defer func() { _ = device.Close() }()
	}
	g := must(generate.New(tinyModel(), opts...))
	for token, err := range g.Tokens(context.Background(), generate.Request{Prompt: []int{5, 6, 7}, MaxTokens: 1}) {
		fmt.Println(must(token, err), g.Close())
	}
	// Output: 26 <nil>
}
