"""One output folder and one work store serve every command."""

import errno
import fcntl
import os
import shutil
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import linear
from gccs_bench.auditing.audit import Audit
from gccs_bench.cli import main
from gccs_bench.storage import output as output_module
from gccs_bench.storage.output import output_folder
from gccs_bench.storage.records import public_argument, public_command

pytestmark = pytest.mark.usefixtures("in_tmp")

AUDIT = ["audit", "good.pt", "--model=linear:build", "--dataset=data.npz", "--eps=0.1"]
NETWORK = """
import linear, torch

class Identity(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: SIGN * gradient)

def build():
    model = linear.build()
    model.register_forward_pre_hook(lambda _, given: Identity.apply(*given))
    return model
"""


@pytest.fixture
def subject():
    np.savez("data.npz", x=linear.X, y=linear.Y)
    torch.save(linear.trained().state_dict(), "good.pt")
    yield
    sys.modules.pop("edited", None)


def interrupted(command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Audit, "_report", interrupt)
        return main(command) == 130


def contents(folder):
    return {path.name: path.read_text() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize(
    "command", [AUDIT, ["table"], ["harden", *AUDIT[1:]]], ids=["audit", "table", "harden"]
)
def test_a_second_command_is_refused_even_without_flock(command, subject, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with output_folder(Path("out"), "other"):
        assert main([*command, "--out=out"]) == 2
    assert "Another run is using out" in capsys.readouterr().err


def test_a_dead_runs_lease_is_taken_over(monkeypatch):
    monkeypatch.setattr(output_module, "_PATIENCE", 1.0)
    with output_folder(Path("alive"), "job"):
        shutil.copytree("alive", "dead")
    with output_folder(Path("dead"), "job") as output:
        output.replace({"a": b"new"})
    assert contents("dead") == {"a": "new"} and not Path("dead", output_module.LEASE).exists()


def test_a_result_is_replaced_whole_wherever_the_command_dies(monkeypatch):
    old, new = {"a": "old", "b": "old"}, {"a": "new", "c": "new"}

    def write(folder, files):
        with output_folder(Path(folder), "job") as output:
            output.replace({name: text.encode() for name, text in files.items()}, old)

    def dying(function):
        def call(*arguments, **options):
            if next(calls) == fatal and Path(arguments[0]).name != output_module.LEASE:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    found = []
    for fatal in range(14):
        calls = count()
        write(folder := f"out{fatal}", old)
        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "unlink"):
                patch.setattr(os, name, dying(getattr(os, name)))
            with suppress(KeyboardInterrupt):
                write(folder, new)
        with output_folder(Path(folder), "job"):
            found.append(contents(folder))
    assert found == [old] * found.count(old) + [new] * found.count(new)
    assert found[0] == old and found[-1] == new


def dying_at(fatal, patch):
    """From that change to a folder on, every one fails, as it does for a killed process."""
    calls = count()

    def dying(function):
        def call(path, *arguments, **options):
            if not str(path).endswith(output_module.LEASE) and next(calls) >= fatal:
                raise KeyboardInterrupt
            return function(path, *arguments, **options)

        return call

    for name in ("replace", "rename", "unlink", "rmdir"):
        patch.setattr(os, name, dying(getattr(os, name)))


def deliver(out, command, is_one_file):
    path = Path(out, "model") if is_one_file else Path(out)
    with output_folder(path, "job", is_one_file=is_one_file, command=command) as output:
        output.refuse_existing("model")
        output.work.under("piece").write(record=1)
        output.overwrite = is_one_file
        output.replace({"model": command.encode()})


@pytest.mark.parametrize("is_one_file", [False, True])
def test_after_a_kill_at_any_step_only_the_same_command_replaces_its_model(
    is_one_file, monkeypatch
):
    for fatal in count():
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            dying_at(fatal, patch)
            deliver(out := f"out{fatal}", "first", is_one_file)
            break
        if Path(out, "model").exists():
            with pytest.raises(ValueError, match="--overwrite"):
                deliver(out, "second", is_one_file)
        deliver(out, "first", is_one_file)
        assert Path(out, "model").read_text() == "first"
    assert fatal > 5
    with pytest.raises(ValueError, match="--overwrite"):
        deliver(out, "first", is_one_file)


def test_a_file_that_was_edited_after_a_kill_is_not_replaced(monkeypatch):
    with output_folder(Path("out"), "job") as output:
        output.replace({"a": b"old"})
        monkeypatch.setattr(output, "finish_replacing", lambda: None)
        output.replace({"a": b"new"})
    Path("out/a").write_text("edited")
    with pytest.raises(ValueError, match="has changed"), output_folder(Path("out"), "job"):
        pass
    assert Path("out/a").read_text() == "edited"


def test_a_users_files_survive_wherever_they_lie():
    names = [
        "work/job/draft.txt",
        "work/job/deep/a",
        ".staged/new/a",
        ".staged.partial/a",
        ".lease",
    ]
    for name in names:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text("mine")
    save_file({"weight": torch.ones(1)}, weights := "out/work/job/0123456789abcdef.safetensors")
    Path("empty/work/job").mkdir(parents=True)
    for out in ("out", "empty"):
        deliver(out, "first", is_one_file=False)
    assert all(Path("out", name).read_text() == "mine" for name in names)
    assert list(Path("out/work/job").glob("*.safetensors")) == [Path(weights)]
    assert Path("empty/work/job").is_dir()


def test_an_interrupted_audit_says_where_its_images_are_until_they_go(
    subject, monkeypatch, capsys, in_tmp
):
    assert interrupted(AUDIT, monkeypatch)
    (work,) = {path.parent for path in Path("cache").rglob("*.safetensors")}
    assert str(in_tmp / work) in capsys.readouterr().err
    assert main([*AUDIT, "--eps=0.05"]) == 0
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_stages_are_not_reused_after_a_backward_pass_is_mended(subject, monkeypatch):
    command = [*AUDIT, "--model=edited:build", "--effort=quick"]
    Path("edited.py").write_text(NETWORK + "SIGN = -1")
    assert interrupted([*command, "--out=resumed"], monkeypatch)
    Path("edited.py").write_text(NETWORK + "SIGN = 1")
    assert main([*command, "--out=resumed"]) == main([*command, "--out=fresh"]) == 0
    for name in ("audit.json", "examples.safetensors"):
        assert Path("resumed", name).read_bytes() == Path("fresh", name).read_bytes()
    assert not Path("resumed/work").exists()


def test_no_absolute_path_stays_in_a_recorded_command():
    command = "gccs table --checkpoint=a.pt,/home/b.pt --out /home/out"
    assert "home" not in public_command(command) and "a.pt,…/b.pt" in public_command(command)
    assert public_argument({"/home/b.pt": {"title": "B"}}) == {"…/b.pt": {"title": "B"}}
