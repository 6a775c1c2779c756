"""Generates text with any `transformers` model that caches a latent."""

import argparse
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from mla_fx.hf import FP8Cache


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name or a folder, such as deepseek-ai/DeepSeek-V2-Lite")
    parser.add_argument("prompts", nargs="*", default=["Latent attention is"])
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--fp8-cache", action="store_true")
    given = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(given.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16).to(device)
    batch = tokenizer(given.prompts, return_tensors="pt", padding=True).to(device)

    settings = {"cache_implementation": "static"}
    if given.fp8_cache:
        # transformers is renaming this keyword.
        name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        settings = {name: FP8Cache(model.config, batch.input_ids.shape[1] + given.tokens)}
    if device == "cuda":
        settings["compile_config"] = CompileConfig(backend="mla_fx")
    else:  # generate compiles by itself only on a GPU
        model.compile(backend="mla_fx")
    tokens = model.generate(**batch, max_new_tokens=given.tokens, **settings)
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n\n")


if __name__ == "__main__":
    main()
