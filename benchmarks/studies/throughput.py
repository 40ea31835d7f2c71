"""Images per second of the table's training loop, over a plain fp32 loop with a DataLoader.

Both train the same layers with the same optimiser and schedule. Run it on an idle machine.
"""

import math
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from gccs_bench.data.dataset import DataSplits, Split
from gccs_bench.data.feed import correct
from gccs_bench.data.loading import load_dataset
from gccs_bench.models.networks import SmallNetwork
from gccs_bench.options.sections import Schedule
from gccs_bench.training.defaults import fastest_precision, rate_factor
from gccs_bench.training.loop import train
from gccs_plugin._support.devices import CPU
from gccs_plugin._support.networks import placement
from gccs_plugin._support.preprocessing import Preprocessing

from .records import Record, print_table, study_parser


def plain_loop(model: nn.Module, split: Split, schedule: Schedule) -> None:
    loader = DataLoader(TensorDataset(*split.tensors()), schedule.batch_size, shuffle=True)
    steps = schedule.epochs * math.ceil(len(split) / schedule.batch_size)
    optimizer = torch.optim.AdamW(
        model.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay
    )
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: rate_factor((at + 0.5) / steps))
    device = placement(model)[0]
    for _ in range(int(schedule.epochs)):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            rates.step()
    next(model.parameters()).cpu()  # It waits for an accelerator.


def plain_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)


def measure(data: DataSplits, schedule: Schedule, device: torch.device = CPU) -> Record:
    record: Record = {"precision": schedule.precision}
    for loop in ("plain", "ours"):
        torch.manual_seed(0)
        network = SmallNetwork(data.shape, len(data.class_names))
        model = nn.Sequential(Preprocessing.given(data.statistics).layer(), network).to(device)
        began = time.perf_counter()
        if loop == "plain":
            # The bare layers, without the network's own switch to channels-last.
            plain_loop(nn.Sequential(model[0], *network.children()), data.train, schedule)
        else:
            train(model, plain_loss, data.train, schedule, 0)
        seconds = time.perf_counter() - began
        accuracy = correct(model, data.test).double().mean().item()
        record[f"{loop}_images_per_second"] = round(schedule.epochs * len(data.train) / seconds)
        record[f"{loop}_accuracy"] = round(100 * accuracy, 2)
    ratio = record["ours_images_per_second"] / record["plain_images_per_second"]
    return record | {"ratio": round(ratio, 2)}


def main() -> None:
    parser = study_parser(__doc__, "throughput")
    parser.add_argument("--dataset", default="fashion-mnist")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    data = load_dataset(options.dataset, options.data_dir)
    schedule = Schedule(epochs=options.epochs, precision=fastest_precision(torch.device("cpu")))
    options.records.once({"dataset": data.name, "epochs": options.epochs}, measure, data, schedule)
    print_table(options.records.read())


if __name__ == "__main__":
    main()
