"""Converts a trained model's linears to MXFP4, and shows its text and perplexity before and after.

    python examples/mxfp4_perplexity.py [--model NAME_OR_FOLDER] [--text FILE]

It needs `transformers`. The default text is the language reference that comes with Python.
"""

import argparse
import math
import pathlib
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mla_fx

WINDOW = 512


def perplexity(model, tokens):
    """Over consecutive windows, each of which starts without context."""
    windows = [window[None] for window in tokens.split(WINDOW) if len(window) > 1]
    total = sum(model(w, labels=w).loss.item() * (w.numel() - 1) for w in windows)
    return math.exp(total / sum(w.numel() - 1 for w in windows))


def describe(name, model, tokenizer, tokens, prompt):
    tensors = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}  # some are tied
    megabytes = sum(tensor.nbytes for tensor in tensors.values()) / 1e6
    print(f"\n{name}: {megabytes:.0f} MB, perplexity {perplexity(model, tokens):.2f}")
    given = tokenizer(prompt, return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**given, max_new_tokens=32, do_sample=False)[0]))


def prepare(summary, model_name, cpu_dtype):
    """Reads the command line, and loads and describes the unpacked model."""
    parser = argparse.ArgumentParser(description=summary.splitlines()[0])
    parser.add_argument("--model", default=model_name)
    parser.add_argument("--text", type=pathlib.Path, help="a UTF-8 file to measure perplexity on")
    parser.add_argument("--tokens", type=int, default=4096, help="how much of the text to use")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--scale-rule", choices=["floor", "even"], default="floor")
    given = parser.parse_args()
    if given.text is not None and not given.text.is_file():
        parser.error(f"{given.text} is not a file")
    text = given.text.read_text("utf-8") if given.text else topics["execmodel"] + topics["types"]

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", cpu_dtype)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: given.tokens], device=device)
    if len(tokens) < 2:
        parser.error("perplexity needs a text of two tokens or more")
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype).to(device)
    print(f"{given.model} on {len(tokens)} tokens")
    describe(str(dtype).removeprefix("torch."), model, tokenizer, tokens, given.prompt)
    return given, model, tokenizer, tokens


@torch.no_grad()
def main():
    # Most CPUs multiply float32 faster than bf16.
    given, model, tokenizer, tokens = prepare(
        __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", torch.float32
    )
    # The output layer often shares the embedding's weight, so packing it would save nothing.
    head = model.get_output_embeddings()
    names = mla_fx.nn.convert_linears(
        model, lambda name, linear: linear is not head, scale_rule=given.scale_rule
    )
    if not names:
        raise SystemExit(f"{given.model} has no nn.Linear to convert")
    describe(f"{len(names)} linears in MXFP4", model, tokenizer, tokens, given.prompt)


if __name__ == "__main__":
    main()
