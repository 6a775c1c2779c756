"""A decode step of an unmodified DeepSeek-V3 with random weights, beside stock Inductor."""

import inspect
import statistics
import time

import torch
import transformers

import mla_fx

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HIDDEN, BATCH, CONTEXT = (2048, 32, 4096) if ON_GPU else (512, 2, 2048)
STEPS = 20
# The keyword for a cache, which transformers is renaming.
FORWARD = inspect.signature(transformers.DeepseekV3ForCausalLM.forward)
CACHE = "cache" if "cache" in FORWARD.parameters else "past_key_values"


def build_model():
    config = transformers.DeepseekV3Config(
        vocab_size=1024,
        hidden_size=HIDDEN,
        intermediate_size=4 * HIDDEN,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def milliseconds(step):
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = build_model()
    prompt = torch.randint(1024, (BATCH, CONTEXT - STEPS - 1), device=DEVICE)
    cache = transformers.StaticCache(model.config, CONTEXT)
    token = model(prompt, **{CACHE: cache}, logits_to_keep=1).logits.argmax(-1)

    def step():
        return model(token, **{CACHE: cache}).logits

    def rewind():
        for layer in cache.layers:
            layer.cumulative_length.fill_(prompt.shape[1])

    name = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    print(f"Batch {BATCH}, {CONTEXT} tokens of context, on {name}. Compiling...\n", flush=True)
    want = step().float()
    print(mla_fx.explain(step)(), end="\n\n", flush=True)
    times = {}
    for backend in ("mla_fx", "inductor"):
        compiled = torch.compile(step, backend=backend, mode="reduce-overhead" if ON_GPU else None)
        rewind()
        error = (compiled().float() - want).norm() / want.norm()
        times[backend] = milliseconds(compiled)
        print(
            f"{backend:9}{times[backend]:7.2f} ms a step, relative error against eager {error:.1e}"
        )
    print(f"mla_fx is {times['inductor'] / times['mla_fx']:.1f} times as fast as stock Inductor")


if __name__ == "__main__":
    main()
