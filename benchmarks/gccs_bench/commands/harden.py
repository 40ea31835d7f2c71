"""The command `gccs harden`, which runs hardening and says what it wrote."""

from ..hardening.pipeline import PAGE, run_hardening
from ..hardening.sources import FromFlags
from ..options.commands import HardenCommand
from ..workers import training_workers
from .ending import Failure


def run(options: HardenCommand, command_line: str) -> str:
    """Harden the model and return the summary to print, or raise Failure if hardening failed."""
    with training_workers(options.timeout, options.device) as workers:
        report = run_hardening(FromFlags(options), options.out, workers)
    if report is None:
        return ""
    # A failure that was raised inside the block would look like a crash to the other processes.
    if report.failure:
        advice = "Try a smaller --eps or more images."
        if not report.selection.candidates:
            advice = "Try a lower --learning-rate."
        elif report.selection.ruled_out:
            advice += (
                f" The training is kept in {options.out / 'work'}, so a larger --max-clean-drop "
                "repeats none of it."
            )
        summary = f"{report}\n\nWrote {options.out / PAGE}, and no weights."
        raise Failure(summary, f"failed: {report.failure}. {advice}", 1)
    names = dict.fromkeys(name.partition("/")[0] for name in report.files)
    written = ", ".join(str(options.out / name) for name in names)
    return f"{report}\n\nWrote {written} and {options.out / PAGE}"
