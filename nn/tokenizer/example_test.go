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

// Only the answer and its end token are trained on.
func ExampleTokenizer_ChatExample() {
	tok, err := tokenizer.Load(context.Background(), "testdata/pieces")
	if err != nil {
		log.Fatal(err)
	}
	tok, err = tok.WithTemplate("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(tok.ChatExample(tokenizer.Chat{Messages: []tokenizer.Message{{Role: "user", Content: "a"}, {Role: "assistant", Content: "b"}}}))
	// Output: {[1 10 2 1 5 7 2] [false false false false true true true]} <nil>
}

func ExampleTokenizer_ID() {
	tok, err := tokenizer.Load(context.Background(), "testdata/pieces")
	if err != nil {
		log.Fatal(err)
	}
	id, found := tok.ID("<s>")
	fmt.Println(id, found, tok.IsSpecial(id))
	// Output: 1 true true
}
