"""Renders conversations with the chat templates of published models, as trl ships them."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# What the templates write as control tokens.
CONTROL = re.compile(r"<\|[\w/ ]+\|>|<｜[^｜]+｜>|<(?:start|end)_of_turn>|</?s>|\[/?[A-Z_]{4,}\]|<\|\w+>|<\w+\|>")
MARKED = [f"{name}_training" for name in ["smollm2", "llama3", "llama3_2", "qwen2_5", "qwen3", "gemma3", "phi3", "mistral"]]


def tokenizer_for(template: str) -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(CONTROL.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def render(tokenizer: PreTrainedTokenizerFast, chat: dict[str, Any], prompt: bool) -> str | None:
    variables = chat.get("Variables") or {}
    try:
        text = tokenizer.apply_chat_template(chat["Messages"], chat.get("Tools"), tokenize=False, add_generation_prompt=prompt, **variables)
    except Exception:  # noqa: BLE001 (a template refuses a conversation with any kind of error)
        return None
    return str(text)


def masks(tokenizer: PreTrainedTokenizerFast, chats: list[dict[str, Any]]) -> list[list[bool] | None]:
    found: list[list[bool] | None] = []
    for chat in chats:
        if render(tokenizer, chat, prompt=False) is None:
            found.append(None)
            continue
        variables = chat.get("Variables") or {}
        encoded = tokenizer.apply_chat_template(chat["Messages"], chat.get("Tools"), return_assistant_tokens_mask=True, **variables)
        found.append([bool(train) for train in encoded["assistant_masks"]])
    return found


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text())
    templates = {path.stem: path.read_text() for path in (Path(trl.__file__).parent / "chat_templates").glob("*.jinja")}
    reply = {}
    for name, template in templates.items():
        tokenizer = tokenizer_for(template)
        folder = str(Path(request["Folder"], name))
        tokenizer.save_pretrained(folder)
        reply[name] = {
            "Folder": folder,
            "Rendered": [render(tokenizer, chat, prompt=False) for chat in request["Chats"]],
            "Prompts": [render(tokenizer, chat, prompt=True) for chat in request["Chats"]],
            "Masks": masks(tokenizer, request["Chats"]) if name in MARKED else [],
        }
    Path(sys.argv[2]).write_text(json.dumps(reply))


if __name__ == "__main__":
    main()
