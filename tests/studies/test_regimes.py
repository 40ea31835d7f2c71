import tomllib

from processes import python
from support import ROOT, results_in

RUN_ALL = """
import sys
from benchmarks.studies.regimes.candidates import main

out, *configs = sys.argv[1:]
small = "--dataset=digits --train-images=300 --hold-out=20 --epochs=1 --precision=fp32"
small += " --tune=decay --decay-factors=1 --train-attack-steps=1 --model=small"
for at, config in enumerate(configs):
    assert main(["table", f"--config={config}", f"--out={out}/{at}", *small.split()]) == 0
"""


def test_every_search_runs_and_keeps_off_the_test_images(tmp_path):
    """In a process of its own, since the candidates join the registry of parts."""
    configs = sorted((ROOT / "benchmarks/regimes").glob("*-fashion-mnist.toml"))
    configs = [path for path in configs if not path.name.startswith(("confirmation", "sizes"))]
    python("-c", RUN_ALL, tmp_path, *configs, cwd=ROOT)
    assert configs
    for at, config in enumerate(configs):
        results = results_in(tmp_path / str(at))
        assert list(results["tuning"]) == tomllib.loads(config.read_text())["defenses"]
        assert not results["runs"]
