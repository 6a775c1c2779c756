"""Keys that are put together one by one, or page by page, are read where they lie."""

import pytest
import torch

from tests.by_example.runs import C, D, H, attend, offsets, one_call, run

pytestmark = pytest.mark.usefixtures("on_device")
sweep = pytest.mark.sweep


def by_pages(pool, pages, length):
    return torch.cat([pool[page] for page in pages[: (length + 3) // 4].tolist()])[:length]


def by_slots(pool, pages, length):
    keys, pages = [], pages.tolist()
    for n in range(length):
        keys.append(pool[int(pages[n // 4]), n % 4, :].reshape(1, D))
    return torch.stack(keys, 1)[0]


def by_page_numbers_in_tensors(pool, pages, length):
    parts = [pool[page] for page in pages[: (length + 3) // 4]]
    return torch.stack(parts).view(-1, D)[:length]


def by_positions(pool, pages, length):
    positions = torch.arange(length)
    return pool[pages[positions // 4], positions % 4]


def by_positions_in_the_used_pages(pool, pages, length):
    positions, used = torch.arange(length), pages[: (length + 3) // 4]
    return pool.view(-1, D)[used[positions // 4] * 4 + positions % 4]


def over_requests(keys_of):
    def f(q, pool, table, lengths):
        outs = []
        for i, length in enumerate(lengths.tolist()):
            outs.append(attend(q[i], keys_of(pool, table[i], length)))
        return torch.stack(outs)

    return f


def paged(*lengths):
    """The table's unused entries are out of range."""
    table = torch.randperm(15).view(5, 3)[: len(lengths)]
    is_used = 4 * torch.arange(3) < torch.tensor(lengths)[:, None]
    q, pool = torch.randn(len(lengths), H, D), torch.randn(15, 4, D)
    return q, pool, table.where(is_used, 99), torch.tensor(lengths)


SLOW = by_page_numbers_in_tensors, by_positions, by_positions_in_the_used_pages


@pytest.mark.parametrize(
    "keys_of", [by_pages, by_slots, *(pytest.param(f, marks=sweep) for f in SLOW)]
)
def test_the_loop_is_one_call_on_the_pool(keys_of):
    result = one_call(over_requests(keys_of), [paged(6, 1, 12, 3), paged(9, 11, 2, 4, 5)])
    assert result.has_conditions


@sweep
@pytest.mark.parametrize("keys_of", [by_slots, by_positions])
def test_a_length_beyond_the_table_raises_as_in_eager(keys_of):
    # On a GPU, eager's assertion would end this process's CUDA context.
    with torch.device("cpu"):
        good = paged(6, 1, 12, 3)
        with pytest.raises(IndexError):
            run(over_requests(keys_of), [good, (*good[:3], torch.tensor([6, 1, 13, 3]))])


def without_the_padding(pool, pages, length):
    parts = []
    for page in pages[: (length + 3) // 4].tolist():
        part = pool[page]
        if page >= 0:
            parts.append(part)
    return torch.cat(parts)


def last_page_first(pool, pages, length):
    parts = [pool[page] for page in pages[: (length + 3) // 4].tolist()]
    parts.reverse()
    return torch.cat(parts)[:length]


def scaled_by_the_count(pool, pages, length):
    parts = [pool[page] for page in pages[: (length + 3) // 4].tolist()]
    return torch.cat(parts) * len(parts)


def only_the_first_page(pool, pages, length):
    return [pool[page] for page in pages[: (length + 3) // 4].tolist()][0]  # noqa: RUF015


def changed_before_the_join(pool, pages, length):
    own, parts = pool.clone(), []
    for page in pages[: (length + 3) // 4].tolist():
        parts.append(own[page])
    own *= 2
    return torch.cat(parts)


@sweep
@pytest.mark.parametrize(
    "keys_of",
    [
        *(without_the_padding, last_page_first, scaled_by_the_count),
        *(only_the_first_page, changed_before_the_join),
    ],
)
def test_look_alikes_give_eagers_answers(keys_of):
    q, pool, table, lengths = good = paged(6, 12)
    padded = torch.where(torch.arange(3) == 1, -1, table)
    run(over_requests(keys_of), [good, (q, pool, padded, lengths)])


@sweep
def test_absorption_is_judged_at_the_lengths_of_the_example():
    def f(q, pool, up, tokens, ends):
        outs = []
        for i in range(len(ends) - 1):
            own = q[tokens[i].item() : tokens[i + 1].item()]
            expanded = pool[ends[i].item() : ends[i + 1].item()] @ up
            keys, values = expanded.view(-1, H, 16).chunk(2, -1)
            scores = torch.einsum("thd,khd->htk", own, keys)
            later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(keys) - len(own) + 1)
            weights = scores.masked_fill(later, -torch.inf).softmax(-1)
            outs.append(torch.einsum("htk,khd->thd", weights, values))
        return torch.cat(outs)

    def call(tokens, lengths):
        q, pool = torch.randn(sum(tokens), H, 8), torch.randn(90, C)
        return q, pool, torch.randn(C, 16 * H) / 8, offsets(tokens), offsets(lengths)

    one_call(f, [call((1, 3, 2), (20, 35, 30))])
    assert not run(f, [call((20, 35, 30), (20, 35, 30))]).ops["attention"]
