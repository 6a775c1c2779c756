"""A softmax whose top may lag behind the largest logit.

Most tiles then need no exchange between a row's threads, and leave the sums as they are. A warp
decides for its 16 rows. Triton has no such branch, so both are in PTX.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_fx.kernels.attention.softmax import by_lane

MOST_LAG = 8.0  # e ** 8 fits fp16


@gluon.constexpr_function
def _top_ptx(exact: bool) -> str:
    """From a thread's peaks in its two rows, and their old tops."""
    exchanges = "".join(
        f"shfl.sync.bfly.b32 other, {row}, {lanes}, 31, -1; max.f32 {row}, {row}, other;"
        for lanes in (1, 2)
        for row in "xy"
    )
    return f"""{{ .reg .pred rises; .reg .f32 lag, x, y, other;
        sub.f32 lag, $2, $4; sub.f32 other, $3, $5; max.f32 lag, lag, other;
        setp.gt.f32 rises, lag, {0.0 if exact else MOST_LAG}; vote.sync.any.pred rises, rises, -1;
        mov.f32 x, $4; mov.f32 y, $5;
        @!rises bra.uni done;
        max.f32 x, x, $2; max.f32 y, y, $3; {exchanges}
        done: mov.f32 $0, x; mov.f32 $1, y; }}"""


@gluon.jit
def _either(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return x


@gluon.jit
def lagging_top(old: gl.tensor, logits: gl.tensor, v: gl.constexpr) -> gl.tensor:
    peaks = gl.max(by_lane(logits), 2)
    tops = gl.convert_layout(old, gl.SliceLayout(1, peaks.type.layout), assert_trivial=True)
    ptx: gl.constexpr = _top_ptx(v.max_logit)
    tops = gl.inline_asm_elementwise(
        ptx, "=f,=f,f,f,f,f", [peaks, tops[:, None]], gl.float32, False, 2
    )
    # A row's threads agree, and ptxas drops the shuffles that this does not use.
    return gl.convert_layout(gl.reduce(tops, 1, _either), old.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _decay_ptx(count: int) -> str:
    """A thread's first and third sums lie in its two rows."""
    decays = 2 * count
    products = "".join(f"mul.f32 ${i}, ${i}, ${decays + i};" for i in range(count))
    return f"""{{ .reg .pred fades;
        setp.neu.f32 fades, ${decays}, 1.0; setp.neu.or.f32 fades, ${decays + 2}, 1.0, fades;
        vote.sync.any.pred fades, fades, -1;
        @!fades bra.uni done; {products} done: }}"""


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=&f"] * count + [*map(str, range(count))] + ["f"] * count)


@gluon.jit
def decayed(sums: gl.tensor, decay: gl.tensor, v: gl.constexpr) -> gl.tensor:
    EACH: gl.constexpr = sums.numel // (32 * v.warps)
    return gl.inline_asm_elementwise(
        _decay_ptx(EACH), _in_place(EACH), [sums, decay[:, None]], gl.float32, False, EACH
    )
