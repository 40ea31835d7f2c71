"""The method's default targets, and its advice for many classes."""

# A ratio of 70, in units that give outputs the size of ordinary logits.
DEFAULT_MEAN = 7.0
DEFAULT_STD = 0.1

MANY_CLASSES = 50
RECOMMENDED_CROSS_ENTROPY = 30.0
