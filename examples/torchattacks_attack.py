"""Attack a GCCS model with torchattacks. Needs `pip install --no-deps torchattacks`."""

import torchattacks
from training_loop import digits, train

import gccs_adapters

training_set, x, y = digits()
model = train(training_set)

pgd = torchattacks.PGD(gccs_adapters.to_torchattacks(model), eps=0.1, alpha=0.025, steps=20)
attacked = {
    "clean": x,
    "torchattacks PGD": pgd(x, y),
    # The libraries' attacks also have a one-line form, which checks what the toolkit returns.
    "torchattacks TGSM": gccs_adapters.attack(model, x, y, "tgsm", toolkit="torchattacks", eps=0.1),
}
for name, images in attacked.items():
    print(f"{name}: {(model.predict(images) == y).float().mean():.1%}")
