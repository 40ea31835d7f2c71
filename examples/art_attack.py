"""Attack a GCCS model with ART's own PGD, then check the figure with the audit."""

from art.attacks.evasion import ProjectedGradientDescent
from training_loop import digits, train

import gccs_adapters
import gccs_bench

training_set, x, y = digits()
model = train(training_set)

classifier = gccs_adapters.to_art(model, input_shape=(1, 8, 8))
pgd = ProjectedGradientDescent(classifier, eps=0.1, eps_step=0.025, max_iter=20, verbose=False)
# Without the labels, ART would attack the model's own predictions.
adversarial = pgd.generate(x.numpy(), y.numpy())

report = gccs_bench.audit(model, x, y, eps=0.1)
print(f"clean: {report.clean:.1%}")
print(f"ART PGD: {(classifier.predict(adversarial).argmax(axis=1) == y.numpy()).mean():.1%}")
print(f"robust accuracy: {report.robust:.1%}")
