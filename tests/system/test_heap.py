from types import SimpleNamespace

import pytest

from headshear.system import heap


@pytest.mark.parametrize(
    ("megabytes", "trimmed_at"),
    [
        ([900, 950, 910, 1000, 950], []),
        ([900, 950, 1000, 1050, 900, 1000, 1100], [3, 6]),
        # What an earlier step needed is no allowance for this one.
        ([5000, 900, 1100], [2]),
    ],
)
def test_the_heap_is_trimmed_when_batches_pile_up_and_only_then(megabytes, trimmed_at, monkeypatch):
    heap.trim_heap()
    found, sizes = [], iter(megabytes)
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=next(sizes) * 2**20))
    library = SimpleNamespace(malloc_trim=lambda _: found.append(batch))
    monkeypatch.setattr(heap, "psutil", SimpleNamespace(Process=lambda: process))
    monkeypatch.setattr(heap, "ctypes", SimpleNamespace(CDLL=lambda _: library))
    for batch in range(len(megabytes)):  # noqa: B007
        heap.limit_heap()
    assert found == trimmed_at
