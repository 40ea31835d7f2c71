"""The method's default targets."""

# The mean is 70 times the std, in units that give outputs the size of ordinary logits.
DEFAULT_MEAN = 7.0
DEFAULT_STD = 0.1

# From this many classes on, the published round target is less accurate than cross-entropy.
MANY_CLASSES = 30
