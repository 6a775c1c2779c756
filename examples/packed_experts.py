"""Packs the experts of a trained MoE, saves and reloads it, and shows what that changes.

    python examples/packed_experts.py [--model NAME_OR_FOLDER] [--text FILE]

It needs `transformers`, and downloads 2.7 GB for the default model.
"""

import tempfile

import torch
from mxfp4_perplexity import WINDOW, describe, prepare

import mla_fx.hf


@torch.no_grad()
def main():
    given, model, tokenizer, tokens = prepare(
        __doc__, "ibm-granite/granite-3.1-1b-a400m-instruct", torch.bfloat16
    )
    names = mla_fx.hf.convert_experts(model, scale_rule=given.scale_rule)
    window = tokens[None, :WINDOW]
    converted = model(window).logits
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = mla_fx.hf.from_pretrained(folder).to(model.device)
        title = f"{len(names)} stacks of experts in MXFP4, saved and reloaded"
        describe(title, model, tokenizer, tokens, given.prompt)
        packed = model(window).logits
        print(f"\nThe same logits as before saving: {torch.equal(packed, converted)}")

        model.dequantize()
        expanded = model(window).logits.float()
    error = (packed - expanded).norm() / expanded.norm()
    same = (packed.argmax(-1) == expanded.argmax(-1)).float().mean()
    print(f"Against the model expanded to bf16: relative error {error:.4f}, same token {same:.1%}")


if __name__ == "__main__":
    main()
