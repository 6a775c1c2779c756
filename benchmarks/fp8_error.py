"""Relative L2 errors of `FP8Cache` against a bf16 cache, on synthetic latents."""

import torch
import transformers

from mla_fx.hf import FP8Cache

BATCH, HEADS, PROMPT, DECODED = 4, 16, 1792, 256


def loud_channels(kv):
    kv[..., ::64] *= 100


def loud_token_in_the_prompt(kv):
    kv[:, :, 0] *= 1000


def loud_token_later(kv):
    kv[:, :, PROMPT + 9] *= 1000


def error(got, want):
    """The mean over tokens, or over heads, so that a loud one does not hide the others."""
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).mean()


def attend(q, kv):
    return (q @ kv.mT).softmax(-1) @ kv[..., :512]


def main():
    config = transformers.DeepseekV3Config(num_hidden_layers=1)
    print("| latents | scales | stored values | attention output |\n| --- | --- | --- | --- |")
    for outliers in (None, loud_channels, loud_token_in_the_prompt, loud_token_later):
        torch.manual_seed(0)
        kv = torch.randn(BATCH, 1, PROMPT + DECODED, 576).bfloat16()
        if outliers:
            outliers(kv)
        q = torch.randn(BATCH, 1, HEADS, 576)
        q *= 2 / (q @ kv[:, :, 1:PROMPT].float().mT).std()  # logits of deviation 2
        for scales in ("token", "tensor"):
            cache = FP8Cache(config, PROMPT + DECODED, scales=scales)
            for part in kv.split([PROMPT, *[1] * DECODED], 2):
                parts = cache.update(*part.split([512, 64], -1), 0)
            stored = torch.cat(parts, -1).float()
            errors = error(stored, kv.float()), error(attend(q, stored), attend(q, kv.float()))
            name = outliers.__name__.replace("_", " ") if outliers else "Gaussian"
            print(f"| {name} | {scales} | {errors[0]:.1%} | {errors[1]:.1%} |")


if __name__ == "__main__":
    main()
