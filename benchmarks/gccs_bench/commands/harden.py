"""`gccs harden`."""

from ..experiment import HardenCommand
from ..hardening import PAGE, run_hardening
from ..workers import joined_workers
from ._ending import Failure


def run(options: HardenCommand, command_line: str) -> str:
    with joined_workers(options.timeout) as workers:
        report = run_hardening(options, workers)
    if report is None:
        return ""
    if report.failure:  # Only now, or the other processes would take it for a crash.
        raise Failure(
            f"{report}\n\nWrote {options.out / PAGE}, and no weights.",
            f"failed: {report.failure}. Try a smaller --eps or more images. The training is kept "
            f"in {options.out / 'work'}, so a larger --max-clean-drop repeats none of it.",
            1,
        )
    names = dict.fromkeys(name.partition("/")[0] for name in report.files)
    written = ", ".join(str(options.out / name) for name in names)
    return f"{report}\n\nWrote {written} and {options.out / PAGE}"
