"""The method's default targets."""

# A ratio of 70, in units that give outputs the size of ordinary logits.
DEFAULT_MEAN = 7.0
DEFAULT_STD = 0.1

# From here the published, round target trails cross-entropy.
MANY_CLASSES = 30
