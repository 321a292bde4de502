"""Builds small tokenizers in the style of each model family, and encodes and decodes with them."""

import json
import sys
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|" + SPACES
SPECIAL = ["<unk>", "<s>", "</s>"]


def byte_level(corpus: list[str], steps: list[Any], regex: bool, prefix: bool = False, ignore_merges: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=regex)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    tokenizer.add_special_tokens([*SPECIAL, "<|end|>"])
    return tokenizer


def sentencepiece(corpus: list[str], strip: bool = True, fallback: bool = True, fuse: bool = True) -> Tokenizer:
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    reserved = SPECIAL + [f"<0x{b:02X}>" for b in range(256)]
    trained.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=900, limit_alphabet=90, special_tokens=reserved, max_token_length=8))
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", fuse_unk=fuse, byte_fallback=fallback))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def families(corpus: list[str]) -> dict[str, Tokenizer]:
    def split(pattern: str) -> list[Any]:
        return [pre_tokenizers.Split(Regex(pattern), "isolated")]

    made = {
        "gpt2": byte_level(corpus, [], regex=True),
        "smollm2": byte_level(corpus, [pre_tokenizers.Digits(individual_digits=True)], regex=True),
        "llama3": byte_level(corpus, split(LLAMA3), regex=False, ignore_merges=True),
        "qwen": byte_level(corpus, split(QWEN), regex=False),
        "tekken": byte_level(corpus, split(TEKKEN), regex=False, ignore_merges=True),
        "llama2": sentencepiece(corpus),
        "phi3": sentencepiece(corpus),
        "mistral": sentencepiece(corpus),
        "gemma3": sentencepiece(corpus, strip=False),
    }
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", made["llama3"].token_to_id("<s>"))])
    made["llama3"].post_processor = processors.Sequence([processors.ByteLevel(), start])
    made["qwen"].normalizer = normalizers.NFC()
    made["qwen"].add_tokens([AddedToken("<think>", normalized=False)])
    for name in ["llama2", "phi3"]:
        made[name].normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made["llama2"].add_tokens([AddedToken("<think>", normalized=True)])
    made["phi3"].add_special_tokens([AddedToken("<|end|>", rstrip=True), AddedToken("</s>", rstrip=True)])
    made["mistral"].pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    made["gemma3"].normalizer = normalizers.Replace(" ", "▁")
    made["gemma3"].pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    made["gemma3"].add_tokens([AddedToken(run * n, normalized=False) for run in "\n\t▁" for n in range(1, 5)])
    return made


def other_settings(corpus: list[str]) -> dict[str, Tokenizer]:
    made = {"prefix": byte_level(corpus, [pre_tokenizers.Digits(individual_digits=False)], regex=True, prefix=True)}
    made["prefix"].normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
    made["prefix"].add_tokens([AddedToken("the", single_word=True), AddedToken("<think>", lstrip=True), AddedToken("é中")])
    for scheme in ["always", "first", "never"]:
        made[scheme] = sentencepiece(corpus, fallback=False, fuse=scheme == "first")
        made[scheme].pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        made[scheme].decoder = decoders.Metaspace(prepend_scheme=scheme)
        made[scheme].post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    for behavior in ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]:
        for invert in [False, True]:
            tokenizer = made[f"{behavior}-{invert}"] = byte_level(corpus, [], regex=False)
            steps = [pre_tokenizers.Split(Regex("[ e]"), behavior, invert), pre_tokenizers.ByteLevel(False, use_regex=False)]
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return made


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text())
    folders = dict(request["Real"])
    for name, tokenizer in (families(request["Corpus"]) | other_settings(request["Corpus"])).items():
        folders[name] = str(Path(request["Folder"], name))
        Path(folders[name]).mkdir()
        tokenizer.save(f"{folders[name]}/tokenizer.json")
    reply = {}
    for name, folder in folders.items():
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        texts = request["Texts"] + (request["Sweep"] if name in request["Swept"] else [])
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        decoded = tokenizer.decode_batch(request["IDs"] + ids[: len(request["Texts"])], skip_special_tokens=False)
        reply[name] = {"Folder": folder, "IDs": ids, "Decoded": decoded}
    Path(sys.argv[2]).write_text(json.dumps(reply))


if __name__ == "__main__":
    main()
