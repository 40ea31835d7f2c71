"""`python -m gccs_bench`, which is the form that torchrun takes."""

from .cli import run

raise SystemExit(run())
