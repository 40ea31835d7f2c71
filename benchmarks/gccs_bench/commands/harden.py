"""`gccs harden`."""

from gccs_plugin.threat_models.norms import NORMS

from ..experiment import HardenCommand, check_own_options
from ..hardening import PAGE, WEIGHTS, run_hardening
from ..measures import check_budgets
from ..workers import chosen_kernels, joined_workers
from ._ending import Failure


def run(options: HardenCommand, command_line: str) -> str:
    check_own_options(options, [options.defense] if options.defense else [])
    check_budgets(None if options.eps is None else [options.eps], NORMS[options.norm]())
    if options.eps == 0:
        raise ValueError("--eps must be above zero.")
    with chosen_kernels(options.deterministic), joined_workers(options.timeout) as workers:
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
    return f"{report}\n\nWrote {options.out / WEIGHTS} and {options.out / PAGE}"
