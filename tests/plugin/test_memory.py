import pytest
import torch

from gccs_adapters.memory import BatchSize, batch_limit


def device_with_room(room, error=torch.OutOfMemoryError):
    def work(rows):
        if rows.stop - rows.start > room:
            raise error("MPS backend out of memory")
        return list(range(rows.start, rows.stop))

    return work


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, MemoryError])
@pytest.mark.parametrize("room", [1, 5, 100])
def test_every_row_is_run_once_whatever_the_room(room, error):
    batch = BatchSize(64)
    parts = batch.map(device_with_room(room, error), 70)
    assert [row for part in parts for row in part] == list(range(70))
    assert min(room, 64) / 2 < batch.size <= room


def test_a_device_without_room_for_one_image_raises_its_own_error():
    with pytest.raises(torch.OutOfMemoryError):
        BatchSize(8).map(device_with_room(0), 8)


def test_other_errors_are_not_retried():
    batch = BatchSize(8)
    with pytest.raises(RuntimeError, match="size of tensor"):
        batch.retry(lambda: torch.zeros(2) + torch.zeros(3))
    assert batch.size == 8


def test_work_is_retried_even_if_a_step_within_it_has_halved_the_size_to_one():
    batch, work = BatchSize(8), device_with_room(1)

    def two_steps():
        rows = slice(0, batch.size)
        batch.map(work, rows.stop)
        return work(rows)

    assert batch.retry(two_steps) == [0]


def test_the_tightest_limit_holds_and_ends_with_its_block():
    with batch_limit(16), batch_limit(None), batch_limit(50):
        assert (BatchSize(128).size, BatchSize(4).size) == (16, 4)
    assert BatchSize(128).size == 128


def test_large_images_start_with_smaller_batches():
    assert BatchSize.for_images((3, 32, 32)).size == 128
    assert BatchSize.for_images((3, 224, 224)).size == 32
