"""`generate` of whole mixtures of experts, called as in the README. On a CPU they are toys."""

import contextlib
import functools
import itertools
import pathlib
import re
import resource
import statistics
import tempfile
import time
from collections import Counter

import torch
from transformers import CompileConfig

import mla_fx.hf
from benchmarks import deepseek, gpt_oss
from benchmarks.isolated import Contender, in_a_process, one_at_a_time
from benchmarks.models import ATTENTION_KERNELS, BACKENDS, as_rows
from benchmarks.rows import OURS, notice
from benchmarks.timing import kernel_profile, microseconds_by_kernel

ON_A_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_A_GPU else "cpu"
TOY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024, "num_attention_heads": 8}
TOY_DEEPSEEK = {**TOY, "moe_intermediate_size": 32, "num_key_value_heads": 8}
DEEPSEEK = (deepseek.V2_LITE, 27) if ON_A_GPU else (deepseek.V2_LITE | TOY_DEEPSEEK, 2)
GPT_OSS = gpt_oss.SIZES_20B | ({} if ON_A_GPU else {**TOY, "num_hidden_layers": 2})
DEEPSEEK_PROMPTS, GPT_OSS_PROMPTS = ((16, 4096), (1, 1024)) if ON_A_GPU else ((4, 40), (1, 200))
# The steps of one call: some in which CUDA graphs are recorded, timed windows, and profiled ones.
SETTLING, WINDOW, WINDOWS, PROFILED = 8, 12, 7, 8
TIMED_UNTIL = SETTLING + WINDOW * WINDOWS
NEW_TOKENS = TIMED_UNTIL + PROFILED + 1
SPARE_SLOTS = 128  # an odd length would slow the vendor's GEMM in Inductor's attention
# After any rounding a random router may pick other experts, so the median of some steps is judged.
LOGITS_TOLERANCE = 0.5


@contextlib.contextmanager
def one_stack_for_all_layers():
    """So that all contenders fit on the GPU while they compile."""
    stacks = {}

    def share(module, name, weight):
        if weight.ndim == 3:
            return torch.nn.Parameter(stacks.setdefault((name, weight.shape), weight.data))
        return None

    with torch.nn.modules.module.register_module_parameter_registration_hook(share):
        yield


def give_each_layer_its_own_stacks(model):
    for weight in model.parameters():
        if weight.ndim == 3:
            weight.data = torch.empty_like(weight).normal_(std=model.config.initializer_range)


class Steps:
    """A logits processor that watches `generate` at work. It first follows `lead`'s tokens."""

    def __init__(self, lead=()):
        self.count, self.marks, self.kernels = 0, [], Counter()
        self.first_logits, self._lead = [], lead

    def __call__(self, tokens, logits):
        if self.count == 0:
            torch.cuda.empty_cache()  # the prompt's pass took gigabytes that others need
        if self.count < SETTLING:
            self.first_logits.append(logits)
            logits = self._lead[self.count] if self._lead else logits
        if self.count in range(SETTLING, TIMED_UNTIL + 1, WINDOW):
            logits[0, 0].item()  # waits for the GPU, as `generate` is about to
            self.marks.append(time.perf_counter())
        if self.count == TIMED_UNTIL and ON_A_GPU:
            self._profile = kernel_profile()
            self._profile.start()
        if self.count == TIMED_UNTIL + PROFILED and ON_A_GPU:
            self._profile.stop()
            self.kernels = microseconds_by_kernel(self._profile, PROFILED)
        self.count += 1
        return logits

    def microseconds(self):
        return [(end - start) / WINDOW * 1e6 for start, end in itertools.pairwise(self.marks)]


@contextlib.contextmanager
def experts_in_use(model):
    """Yields how many each layer's last call used."""
    counts = {}

    def count(module, args):
        counts[module] = len(args[1].unique())

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(count))
        yield counts.values()


def contender(model, backend, prompts, figures):
    prompt = torch.randint(1, 1024, prompts, device=DEVICE)
    config = CompileConfig(backend=backend)
    config._compile_all_devices = True
    # A sliding window's position would be compiled as a constant first, and then once more.
    torch.compiler.config.dynamic_sources = ".*cumulative_length_int"

    def generate(count, lead=(), **more):
        steps = Steps(lead)
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            cache_implementation="static",
            compile_config=config,
            max_new_tokens=count,
            max_cache_len=prompts[1] + SPARE_SLOTS,
            do_sample=False,
            logits_processor=[steps],
            **more,
        )
        return steps

    start = time.perf_counter()
    generate(3)
    notice(f"{model.config.model_type}, {backend}: compiled in {time.perf_counter() - start:.0f} s")
    torch.cuda.empty_cache()

    def step_microseconds():
        give_each_layer_its_own_stacks(model)
        with experts_in_use(model) as counts:
            want = generate(SETTLING, disable_compile=True).first_logits
        figures["experts in use"] = statistics.mean(counts)
        if ON_A_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        steps = generate(NEW_TOKENS, lead=want)
        got, want = torch.stack(steps.first_logits), torch.stack(want)
        errors = (got - want).norm(dim=2) / want.norm(dim=2)
        figures["error"] = errors[1:].median().item()  # the prompt's pass is never compiled
        notice(f"errors by step: {' '.join(f'{e:.3f}' for e in errors.median(1).values)}")
        notice(f"windows: {' '.join(f'{t:.0f}' for t in steps.microseconds())}")
        figures.update(_profile_figures(steps.kernels, backend) if ON_A_GPU else {})
        if not figures["error"] < LOGITS_TOLERANCE:
            raise AssertionError(f"relative error {figures['error']:.3g} against eager")
        return statistics.median(steps.microseconds())

    return Contender(step_microseconds, lambda t: {"tokens/s": prompts[0] / t * 1e6, **figures})


def _profile_figures(kernels, backend):
    for name, microseconds in kernels.most_common(30 if backend == "mla_fx" else 5):
        notice(f"{microseconds:9.0f}  {name[:110]}")
    return {
        "peak MB": torch.cuda.max_memory_reserved() / 1e6,  # with the prompt's pass
        "in kernels": kernels.total(),
        "in attention": sum(t for name, t in kernels.items() if name.endswith(ATTENTION_KERNELS)),
    }


def prepare_deepseek(backend):
    with one_stack_for_all_layers():
        model = deepseek.build("deepseek_v2", *DEEPSEEK, 1, DEVICE)
    return contender(model, backend, DEEPSEEK_PROMPTS, {})


def build_gpt_oss():
    with one_stack_for_all_layers():
        return gpt_oss.build(GPT_OSS, DEVICE)


def write_gpt_oss(folder):
    gpt_oss.write_checkpoint(build_gpt_oss(), folder)


def _peak_host_megabytes():
    """Resident, with the pages of mapped files."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def prepare_gpt_oss(backend):
    if backend != "mla_fx":
        return contender(build_gpt_oss(), backend, GPT_OSS_PROMPTS, {})
    with tempfile.TemporaryDirectory() as folder:
        in_a_process(write_gpt_oss, folder)  # this one's peak is to be that of loading
        files = pathlib.Path(folder).glob("*.safetensors")
        figures = {"files MB": sum(file.stat().st_size for file in files) / 1e6}
        torch.zeros(1, device=DEVICE)
        figures["host MB before"], start = _peak_host_megabytes(), time.perf_counter()
        model = mla_fx.hf.from_pretrained(folder, device_map=DEVICE)
    figures["load s"] = time.perf_counter() - start
    figures["load host MB"] = _peak_host_megabytes()
    figures["load GPU MB"] = torch.cuda.max_memory_reserved() / 1e6
    notice(f"loaded: {figures}")
    return contender(model, backend, GPT_OSS_PROMPTS, figures)


def rows(only=None):
    models = {
        "DeepSeek-V2-Lite": (prepare_deepseek, DEEPSEEK_PROMPTS),
        "gpt-oss-20b": (prepare_gpt_oss, GPT_OSS_PROMPTS),
    }
    jobs = {}
    for model, (prepare, (batch, length)) in models.items():
        group, shape = f"generate, {model}", f"batch {batch}, context {length}"
        for name, backend in BACKENDS.items() if re.search(only or "", group) else ():
            jobs[group, shape, name] = functools.partial(prepare, backend)
    # The packed model is whole from the start, so it leaves the GPU first.
    first = dict(sorted(jobs.items(), key=lambda job: (job[0][2] != OURS, "gpt" not in job[0][0])))
    yield from as_rows(one_at_a_time(first))
