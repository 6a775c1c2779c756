"""A loop over requests that branches on its offsets becomes one ragged call, unchanged."""

import torch

import mla_fx

LATENT, ROPE, HEADS, SCALE = 512, 64, 16, 192**-0.5


def reference(q, pool, indptr):
    assert indptr[-1].item() <= len(pool)
    out = q.new_zeros(len(q), HEADS, LATENT)
    for i in range(len(q)):
        start, stop = indptr[i].item(), indptr[i + 1].item()
        if start >= stop:
            continue
        kv = pool[start:stop]
        out[i] = (q[i] @ kv.T * SCALE).float().softmax(-1).to(q.dtype) @ kv[:, :LATENT]
    return out


@torch.no_grad()
def main():
    like = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.bfloat16}
    pool, fused = torch.randn(900, LATENT + ROPE, **like), mla_fx.compile(reference)
    for offsets in ([0, 700, 750, 900], [0, 5, 5, 80, 400, 401]):  # one compilation serves both
        q = torch.randn(len(offsets) - 1, HEADS, LATENT + ROPE, **like)
        args = q, pool, torch.tensor(offsets, device=q.device)
        got, want = fused(*args).float(), reference(*args).float()
        print(f"offsets {offsets}: relative error {(got - want).norm() / want.norm():.1e}")
    print(f"\n{mla_fx.summary()}")


if __name__ == "__main__":
    main()
