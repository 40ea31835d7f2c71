import shutil
import subprocess

import pytest

from support import ROOT


def compiled(folder, table, has_figure=True):
    """The text of examples/paper.tex around the folder `table`. Nothing may overflow the page."""
    tools = all(map(shutil.which, ("pdflatex", "pdftotext", "kpsewhich")))
    if not tools or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs LaTeX with booktabs, and pdftotext")
    shutil.copytree(table, folder / "own-defense")
    lines = (ROOT / "examples/paper.tex").read_text().splitlines()
    kept = (line for line in lines if has_figure or "includegraphics" not in line)
    (folder / "paper.tex").write_text("\n".join(kept))
    for _ in range(2):  # The second run knows the labels.
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout
    return subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=folder, text=True)
