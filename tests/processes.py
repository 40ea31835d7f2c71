"""Other Python processes. Importing torch takes seconds, so most are forked from one that has."""

import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["gccs_bench.commands.table", "torch.distributed.run"])


def python(*arguments, cwd=None):
    """What a fresh interpreter prints."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@contextmanager
def forked(module, *arguments, log, **variables):
    """`python -m module` in this folder, until the block ends. `log` gets all that it prints."""
    job = [module, *map(str, arguments)], log, os.environ | variables
    process = _SERVER.Process(target=_run, args=job)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _run(command, log, variables):
    gc.freeze()  # Collecting the server's objects would copy their pages.
    os.environ.update(variables)
    with Path(log).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv, sys.path[:0] = command, [str(Path.cwd())]
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


def two_ranks(*command, agents=False, **variables):
    """Each one's status and output. With `agents`, they are two hosts, each with its torchrun."""
    port, processes = _free_port(), []
    with ExitStack() as stack:
        for rank in "01":
            if agents:
                launcher, place = ["torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"], {}
                launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m"]
            else:
                launcher, place = [], {"WORLD_SIZE": "2", "RANK": rank}
                place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            running = forked(*launcher, *command, log=f"rank{rank}.log", **place, **variables)
            processes.append(stack.enter_context(running))
        for process in processes:
            process.join(200)
            assert not process.is_alive()
    printed = [Path(f"rank{rank}.log").read_text() for rank in "01"]
    return [process.exitcode for process in processes], printed


def torchrun(*arguments):
    """What two processes on one host print."""
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    return python("-m", "torch.distributed.run", *place, *arguments)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
