package finetune_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/fusegrad/fusegrad/nn/finetune"
)

// This downloads a model, so it is not run as a test.
func ExampleRun() {
	report, err := finetune.Run(context.Background(), finetune.Config{
		Model: "HuggingFaceTB/SmolLM2-135M-Instruct", Data: "chats.jsonl", Out: "adapter",
		Recipe: finetune.Recipe{Rank: 8, StepTokens: 4096},
		Log:    os.Stderr,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("the held-out loss went from %.2f to %.2f\n", report.HeldOutBefore, report.HeldOutAfter)
}
