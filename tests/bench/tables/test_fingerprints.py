"""A change to a user's code changes the key of its row, and nothing else does."""

import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import gccs_bench
from gccs_bench.options.commands import Experiment
from gccs_bench.options.parsing import read_options
from gccs_bench.tables.plan import TablePlan
from gccs_bench.workers import Workers
from processes import python

HEAD = """
import collections, dataclasses, enum, functools, json, logging, os, random, re, threading
from pathlib import Path
from random import uniform
import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy as ce

STEPS = [0]
def late(term):
    STEPS[0] += 1
    return term() if STEPS[0] > 100 else 0
"""
# In each of these, @ stands for 1 before the change and for 2 after it. The term acts only in
# late epochs, so no first batch shows the change.
TERMS = {
    "constant": ("", "@"),
    "operator": ("", "[1 + len(x), 1 - len(x)][@ - 1]"),
    "global": ("WEIGHT = @", "WEIGHT"),
    "helper": ("def inner(): return @\ndef outer(): return inner()", "outer()"),
    "default": ("def weight(value=@): return value", "weight()"),
    "keyword default": ("def weight(*, value=@): return value", "weight()"),
    "closure": ("weight = (lambda value: lambda: value)(@)", "weight()"),
    "partial": ("weight = functools.partial(max, @)", "weight(0)"),
    "dictionary": ("CONFIG = {'a': {'b': [@]}}", "CONFIG['a']['b'][0]"),
    "set": ("NAMES = {'a', 'b', 'c', 'd@'}", "len(NAMES)"),
    "array": ("TABLE = np.zeros(5000); TABLE[2500] = @", "TABLE.sum()"),
    "tensor": ("TABLE = torch.zeros(5000); TABLE[2500] = @", "TABLE.sum()"),
    "class attribute": ("class Config: weight = @", "Config.weight"),
    "inherited method": ("class A:\n def f(self): return @\nclass B(A): pass", "B().f()"),
    "property": ("class A:\n f = property(lambda self: @)", "A().f"),
    "static method": ("class A:\n f = staticmethod(lambda: @)", "A.f()"),
    "slots": ("class A: __slots__ = 'w',\na = A(); a.w = @", "a.w"),
    "dataclass": ("A = dataclasses.make_dataclass('A', ['w']); a = A(@)", "a.w"),
    "named tuple": ("a = collections.namedtuple('A', 'w')(@)", "a.w"),
    "enum": ("class A(enum.Enum): W = @", "A.W.value"),
    "function attribute": ("def f(): pass\nf.weight = @", "f.weight"),
    "library decorator": ("f = torch.no_grad()(lambda: @)", "f()"),
    "cached function": ("f = functools.cache(lambda: @)", "f()"),
    "library function": ("f = [torch.sin, torch.cos][@ - 1]", "f(x).sum()"),
    "library loss": ("f = nn.CrossEntropyLoss(label_smoothing=0.@)", "f(model(x), y)"),
    "teacher": ("torch.manual_seed(@); teacher = nn.Conv2d(1, 1, 3)", "teacher(x).sum()"),
    "teacher's mode": ("teacher = nn.Dropout().train(@ == 1)", "teacher(x).sum()"),
    "traced teacher": ("f = torch.jit.trace(nn.Threshold(@, 0), torch.ones(1))", "f(x).sum()"),
    "hook": ("f = nn.ReLU(); f.register_forward_hook(lambda m, i, o: @ * o)", "f(x).sum()"),
    "dynamic global": ("w1 = @", "globals()['w' + str(1)]"),
    "noise": ("", "@ * uniform(0, 1) * np.random.rand() * torch.rand(())"),
    "generator's seed": ("rng = np.random.default_rng(@)", "rng.random()"),
    "logging beside it": (
        "log, lock, text = logging.getLogger(), threading.Lock(), re.compile('a')",
        "@ * bool([log, lock, text])",
    ),
}
CASES = {
    name: f"{before}\ndef loss(model, x, y): return ce(model(x), y) + late(lambda: {term})"
    for name, (before, term) in TERMS.items()
}
PLAIN = "def loss(model, x, y): return ce(model(x), y)"
QUICK = {"tuning": "never", "attacks": [], "curve_images": 0, "epochs": 1, "train_images": 100}
QUICK |= {"attack_images": 4, "effort": "quick", "test_images": 40}


@pytest.fixture(autouse=True)
def forgotten(in_tmp, monkeypatch):
    monkeypatch.syspath_prepend(in_tmp)
    yield
    for name in ("cell", "helper"):
        sys.modules.pop(name, None)


def define(code, name="cell"):
    """Make a module that has no file, as a notebook is."""
    sys.modules[name] = module = types.ModuleType(name)
    exec(HEAD + code, vars(module))
    return module


def key(row="cell:loss", options=None, **flags):
    """Return all that a stored result of this row is filed under."""
    arguments = QUICK | {"defenses": row, "options": {row: options} if options else {}} | flags
    plan = TablePlan.of(read_options(Experiment, arguments), Workers())
    rows = [row.identity for row in plan.defenses] + [row.run(0).source for row in plan.given]
    return rows, plan.protocol.training_key(), plan.protocol.stock


def assert_only_the_change_counts(prepare, **arguments):
    keys = []
    for value in (1, 1, 2):
        prepare(value)
        keys.append(key(**arguments))
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", CASES)
def test_a_change_that_acts_only_in_late_epochs(name):
    assert_only_the_change_counts(lambda value: define(CASES[name].replace("@", str(value))))


@pytest.mark.parametrize(
    "term",
    [
        "late(lambda: json.loads(Path('weight.json').read_text()))",
        "late(lambda: json.load(open(FILE)))",
        "late(lambda: json.load(open(given)))",
        "late(lambda: json.load(open(Path('inputs') / 'other.json')))",
        "late(lambda: json.load(open(f'{FOLDER}/other.json')))",
        "late(lambda: int(os.environ['WEIGHT']))",
        "json.load(open('weight'.lower() + '.json'.lower()))",
        "AT_IMPORT",
    ],
)
def test_a_change_to_what_a_loss_reads(term, monkeypatch):
    def prepare(value):
        Path("weight.json").write_text(str(value))
        Path("inputs").mkdir(exist_ok=True)
        Path("inputs/other.json").write_text(str(value))
        monkeypatch.setenv("WEIGHT", str(value))
        define(
            "FOLDER = os.path.abspath('inputs')\n"
            "FILE = Path('weight.json'); AT_IMPORT = json.loads(FILE.read_text())\n"
            f"def loss(model, x, y, given=None): return ce(model(x), y) + {term}"
        )

    options = {"given": "weight.json"} if "given" in term else None
    assert_only_the_change_counts(prepare, options=options)


@pytest.mark.parametrize("place", ["import helper\ndef f():", "def f():\n import helper"])
def test_a_value_that_was_set_on_another_module(place):
    def prepare(value):
        define("def weight(): return WEIGHT", "helper").WEIGHT = value
        define(f"{place}\n return helper.weight()\n{PLAIN} + late(f)")

    assert_only_the_change_counts(prepare)


NETWORKS = {
    "activation": "nn.Sequential(nn.Flatten(), [nn.ReLU, nn.Tanh][@ - 1](), nn.Linear(64, 10))",
    "dropout from a file": "nn.Sequential(nn.Flatten(), nn.Dropout(read() / 9), nn.Linear(64, 10))",
    "weights from a file": "nn.Sequential(nn.Flatten(), filled(nn.Linear(64, 10)))",
}
BUILDERS = """
def read(): return json.load(open('weight'.lower() + '.json'.lower()))
def filled(layer): nn.init.constant_(layer.bias, read()); return layer
def network(): torch.manual_seed(0); return {}
"""


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "use",
    [
        {"row": "gccs", "model": "cell:network"},
        {"row": "cross-entropy", "options": {"model": "cell:network"}},
        {"row": "none", "checkpoint": "cell:network"},
    ],
)
def test_a_change_to_a_network(name, use):
    def prepare(value):
        Path("weight.json").write_text(str(value))
        define(BUILDERS.format(NETWORKS[name].replace("@", str(value))))

    assert_only_the_change_counts(prepare, **use)


def test_an_upgraded_library_leaves_a_given_model_the_same(monkeypatch):
    define(BUILDERS.format(NETWORKS["activation"].replace("@", "1")))
    before = key(row="none", checkpoint="cell:network")
    Path("upgraded.py").write_text("# The next release of torch's linear layers.")
    monkeypatch.setattr(nn.modules.linear, "__file__", str(Path("upgraded.py").resolve()))
    assert key(row="none", checkpoint="cell:network") == before


@pytest.mark.parametrize(
    ("code", "use"),
    [
        ("def f(x): return x ** @", {"row": "gccs", "options": {"transform": "cell:f"}}),
        ("def f(model, x, y, eps): return x * @", {"row": "gccs", "attacks": "cell:f"}),
    ],
)
def test_a_change_to_a_transform_or_an_attack(code, use):
    assert_only_the_change_counts(lambda value: define(code.replace("@", str(value))), **use)


def test_a_fine_tuned_row_depends_on_the_baselines_transform():
    options = {"cross-entropy": {"transform": "cell:f"}, "gccs:fine-tuned": {"transform": "cell:g"}}
    arguments = QUICK | {"defenses": "gccs:fine-tuned", "options": options}
    sources = []
    for power in (1, 2):
        define(f"def f(x): return x ** {power}\ndef g(x): return x")
        sources.append(TablePlan.of(read_options(Experiment, arguments), Workers()).defenses[0])
    assert sources[0].source != sources[1].source


def test_a_module_that_is_older_than_its_file():
    Path("cell.py").write_text(HEAD + CASES["constant"].replace("@", "1"))
    __import__("cell")
    Path("cell.py").write_text(HEAD + CASES["constant"].replace("@", "22"))
    stale = key()
    del sys.modules["cell"]
    assert key() != stale


@pytest.mark.parametrize("term", ["next(numbers)", "late(lambda: next(numbers))", "1 / 0"])
def test_what_cannot_be_compared_is_never_reused(term):
    keys = []
    for _ in range(2):
        define(f"numbers = (n for n in range(9))\n{PLAIN} + {term}")
        keys.append(key())
    assert keys[0] != keys[1]


def test_a_log_and_unrelated_globals_are_no_change():
    code = f"def log(): return open('log.txt', 'a').write('.')\n{PLAIN}.mean() + log()"
    define(code)
    first = key()
    define(f"{code}\nmean = model = object()")
    assert key() == first


def test_a_rows_key_does_not_depend_on_the_rows_beside_it():
    code = CASES["constant"].replace("@", "1") + "\ndef other(*batch): return loss(*batch)"
    define(code)
    alone = key()[0]
    define(code)
    assert key("cell:other,cell:loss")[0][1:] == alone


@pytest.mark.slow
def test_another_process_finds_the_same_digests():
    program = f"""
import json, sys, types
from gccs_bench.defenses.fingerprints import Snapshot
for name, code in json.loads({json.dumps(CASES)!r}).items():
    sys.modules["cell"] = module = types.ModuleType("cell")
    exec({HEAD!r} + code.replace("@", "1"), vars(module))
    print(name, Snapshot(module.loss).digest, Snapshot(module.loss).unreadable)
"""
    assert "PYTHONHASHSEED" not in os.environ
    first, second = (python("-W", "ignore", "-c", program).splitlines() for _ in range(2))
    assert first == second and all(line.endswith(" None") for line in first)


def test_a_table_says_what_it_reused_and_training_is_no_edit(short_search):
    def table(**flags):
        return gccs_bench.table(defenses="cross-entropy,cell:loss", out="out", **QUICK | flags)

    cell = define(f"LOSSES = []\n{PLAIN} + bool(LOSSES.append(torch.rand(())))")
    assert table().reused == {} and len(cell.LOSSES) > 1
    report = table(seeds=2)
    assert report.reused == {"cross-entropy": [0], "cell:loss": [0]}
    assert "cell:loss (seed 0)" in " ".join(str(report).split())
    define(f"{PLAIN} / 2")
    assert table().reused == {"cross-entropy": [0, 1]}


def test_a_changed_model_in_memory_is_attacked_again(short_search, trained):
    def clean():
        flags = {"defenses": "none", "checkpoint": "cell:model", "attacks": [], "curve_images": 0}
        return gccs_bench.table(out="out", attack_images=4, **flags).rows[0]["clean"]

    cell = define("def model(): return net")
    cell.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    assert clean() < 0.4
    cell.net = trained("cross-entropy")
    assert clean() > 0.9


def test_no_file_holds_the_absolute_path_in_a_keyword(in_tmp, short_search):
    torch.save(1, path := in_tmp / "teacher.pt")
    define("def loss(model, x, y, teacher): return ce(model(x), y) * torch.load(teacher)")
    options = {"cell:loss": {"teacher": str(path)}}
    gccs_bench.table(defenses="cell:loss", options=options, out=in_tmp / "out", **QUICK)
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    assert len(files) > 5 and not [one for one in files if bytes(in_tmp) in one.read_bytes()]
