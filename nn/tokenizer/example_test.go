package tokenizer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/fusegrad/fusegrad/nn/tokenizer"
)

func Example() {
	tok, err := tokenizer.Load(context.Background(), "testdata/pieces") // or a name on the hub
	if err != nil {
		log.Fatal(err)
	}
	ids, err := tok.Encode("ab é")
	if err != nil {
		log.Fatal(err)
	}
	text, err := tok.Decode(ids)
	fmt.Println(ids, text, err)
	// Output: [1 11 5 3 4] <s> ab é <nil>
}

func ExampleTokenizer_Prompt() {
	tok, err := tokenizer.Load(context.Background(), "testdata/pieces")
	if err != nil {
		log.Fatal(err)
	}
	// A model that was tuned for chat brings a template of its own.
	tok, err = tok.WithTemplate("{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}{{ '[assistant]' if add_generation_prompt }}")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(tok.Prompt(tokenizer.Chat{Messages: []tokenizer.Message{{Role: "user", Content: "Hello"}}}))
	// Output: [user] Hello [assistant] <nil>
}

func ExampleStream() {
	tok, err := tokenizer.Load(context.Background(), "testdata/pieces")
	if err != nil {
		log.Fatal(err)
	}
	stream := tok.NewStream([]int{1, 11})
	for _, id := range []int{5, 3, 4} { // the last two are the bytes of one character
		text, err := stream.Next(id)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%q ", text)
	}
	fmt.Printf("%q\n", stream.Flush())
	// Output: " " "" "é" ""
}
