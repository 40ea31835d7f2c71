"""The experiments behind the docs' figures. Run one as `python -m benchmarks.studies.NAME`."""
