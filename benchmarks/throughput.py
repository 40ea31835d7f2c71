"""Images per second of the table's training loop, over a plain fp32 loop with a DataLoader.

Both train the same layers with the same optimiser and schedule. Run it on an idle machine.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import _records
from gccs_bench._data import Split, load_dataset
from gccs_bench._networks import SmallNetwork
from gccs_bench._training import Schedule, _rate_factor, correct, fastest_precision, train
from gccs_plugin._inputs import Normalize


def plain_loop(model: nn.Module, split: Split, schedule: Schedule) -> None:
    loader = DataLoader(TensorDataset(*split.tensors()), schedule.batch_size, shuffle=True)
    steps = schedule.epochs * math.ceil(len(split) / schedule.batch_size)
    optimizer = torch.optim.AdamW(
        model.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay
    )
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda at: _rate_factor((at + 0.5) / steps)
    )
    for _ in range(int(schedule.epochs)):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            rates.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="fashion-mnist")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=_records.RESULTS / "throughput.jsonl")
    options = parser.parse_args()
    data = load_dataset(options.dataset, options.data_dir)
    schedule = Schedule(options.epochs, precision=fastest_precision(torch.device("cpu")))

    record = {"dataset": data.name, "epochs": options.epochs, "precision": schedule.precision}
    for loop in ("plain", "ours"):
        torch.manual_seed(0)
        network = SmallNetwork(data.shape, len(data.class_names))
        model = nn.Sequential(Normalize(data.statistics), network)
        began = time.perf_counter()
        if loop == "plain":
            # The bare layers, without the network's own switch to channels-last.
            plain_loop(nn.Sequential(model[0], *network.children()), data.train, schedule)
        else:
            train(
                model,
                lambda net, x, y: nn.functional.cross_entropy(net(x), y),
                data.train,
                schedule,
                0,
            )
        seconds = time.perf_counter() - began
        record[f"{loop}_images_per_second"] = round(options.epochs * len(data.train) / seconds)
        record[f"{loop}_accuracy"] = round(
            100 * correct(model, data.test).double().mean().item(), 2
        )
    ratio = record["ours_images_per_second"] / record["plain_images_per_second"]
    _records.append(options.out, {**record, "ratio": round(ratio, 2)})


if __name__ == "__main__":
    main()
