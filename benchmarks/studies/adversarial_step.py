"""The time of a step of PGD-AT in this project's loop, beside that in a plain PyTorch loop.

Both have the same network, optimiser, adversary and precision, and their images on the device.
Each runs for two epochs, of which the second is timed. Run it on an idle machine.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gccs_bench.data.dataset import ImagesInMemory, Split
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import Context
from gccs_bench.devices import chosen_device, device_name
from gccs_bench.models.networks import build_network
from gccs_bench.options.sections import Schedule
from gccs_bench.training.defaults import fastest_precision
from gccs_bench.training.loop import train
from gccs_bench.training.step import Replica

from .records import Record, print_table, study_parser

_SHAPE, _CLASSES, _EPS = (3, 32, 32), 10, 8 / 255

AfterEpoch = Callable[[nn.Module, int], None]


def plain_loop(
    images: Split, schedule: Schedule, steps: int, model: nn.Module, after_epoch: AfterEpoch
) -> None:
    device = next(model.parameters()).device
    pixels, labels = (one.to(device) for one in images.tensors())
    optimizer = torch.optim.SGD(
        model.parameters(), schedule.learning_rate, 0.9, 0, schedule.weight_decay, nesterov=True
    )

    def loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, schedule.precision == "bf16"):
            return cross_entropy(model(x), y)

    for epoch in range(schedule.epochs):
        for rows in torch.randperm(len(labels), device=device).split(schedule.batch_size):
            x, y = pixels[rows], labels[rows]
            points = (x + torch.empty_like(x).uniform_(-_EPS, _EPS)).clamp(0, 1)
            for _ in range(steps):
                (gradient,) = torch.autograd.grad(loss(points.requires_grad_(), y), points)
                points = points.detach() + min(2.5 / steps, 1.25) * _EPS * gradient.sign()
                points = points.clamp(x - _EPS, x + _EPS).clamp(0, 1)
            optimizer.zero_grad()
            loss(points, y).backward()
            optimizer.step()
        after_epoch(model, epoch + 1)


def measure(
    network: str, steps: int, batch_size: int, batches: int, device: torch.device
) -> Record:
    count = batch_size * batches
    x, y = torch.rand(count, *_SHAPE), torch.randint(_CLASSES, (count,))
    images, precision = Split.whole(ImagesInMemory(x), y), fastest_precision(device)
    schedule = Schedule(epochs=2, batch_size=batch_size, optimizer="sgd", precision=precision)

    def ours(name: str, model: nn.Module, after_epoch: AfterEpoch, *, graphs: bool) -> None:
        context = Context(_EPS, attack_steps=steps, attacks_in_eval_mode=False)
        loss, replica = Defense.parse(name).loss(context), Replica(cuda_graphs=graphs)
        train(model, loss, images, schedule, 0, replica=replica, after_epoch=after_epoch)

    def milliseconds(loop: Callable[[nn.Module, AfterEpoch], None]) -> float:
        ends = []

        def note(model: nn.Module, _epoch: int) -> None:
            next(model.parameters()).cpu()  # It waits for an accelerator.
            ends.append(time.perf_counter())

        loop(build_network(network, _SHAPE, _CLASSES).to(device), note)
        return 1000 * (ends[1] - ends[0]) / batches

    plain = milliseconds(partial(plain_loop, images, schedule, steps))
    record: Record = {"precision": precision, "plain_milliseconds": round(plain, 2)}
    for graphs in (False, True) if device.type == "cuda" else (False,):
        usual, gccs = (
            milliseconds(partial(ours, name, graphs=graphs)) for name in ("pgd-at", "gccs+pgd-at")
        )
        how = "with_graphs" if graphs else "without_graphs"
        record[how] = {"times_faster": round(plain / usual, 2), "gccs": round(gccs / usual, 3)}
    return record


def main() -> None:
    parser = study_parser(__doc__, "adversarial-step")
    parser.add_argument("--model", default="preact-resnet18")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--batches", type=int, default=100)
    options, device = parser.parse_args(), chosen_device(None)
    for steps in (1, 10):
        sizes = {"batch_size": options.batch_size, "batches": options.batches}
        key = {"model": options.model, "attack_steps": steps, **sizes}
        arguments = *key.values(), device
        options.records.once(key | {"device": device_name(device)}, measure, *arguments)
    print_table(options.records.read())


if __name__ == "__main__":
    main()
