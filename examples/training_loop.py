"""An ordinary training loop on scikit-learn's digits. The two marked lines make it GCCS."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import gccs_plugin


def digits() -> tuple[TensorDataset, Tensor, Tensor]:
    """Return the training set, then the test images and labels."""
    data = load_digits()
    x = torch.tensor(data.images / 16, dtype=torch.float32)[:, None]
    y = torch.tensor(data.target)
    return TensorDataset(x[:1500], y[:1500]), x[1500:], y[1500:]


def train(dataset: TensorDataset) -> gccs_plugin.GCCSClassifier:
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(),
        nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(),
        nn.Flatten(), nn.Linear(32 * 4 * 4, 10),
    )  # fmt: skip
    model = gccs_plugin.wrap(network, num_classes=10)  # Was: model = network
    criterion = model.criterion()  # Was: criterion = nn.CrossEntropyLoss()

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    for _ in range(10):
        for x, y in DataLoader(dataset, batch_size=64, shuffle=True):
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
    return model.eval()


if __name__ == "__main__":
    training_set, x_test, y_test = digits()
    predictions = train(training_set).predict(x_test)
    print(f"clean: {(predictions == y_test).float().mean():.1%}")
