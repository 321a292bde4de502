package generate_test

import (
	"context"
	"fmt"
	"log"

	"github.com/fusegrad/fusegrad/nn/generate"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

func Example() {
	ctx := context.Background()
	// This stands in for pretrained.Load(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct").
	model, err := pretrained.Load(ctx, "../pretrained/testdata/tiny", pretrained.WithRandomWeights(1))
	if err != nil {
		log.Fatal(err)
	}
	g, err := generate.New(model)
	if err != nil {
		log.Fatal(err)
	}
	for token, err := range g.Tokens(ctx, generate.Request{Prompt: []int{5, 6, 7}, MaxTokens: 4, Temperature: 0.8, Seed: 1}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(token, " ")
	}
	fmt.Println(g.Close())
	// Output: 38 32 39 19 <nil>
}
