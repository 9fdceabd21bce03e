"""`python -m jaxplan error-rate`."""

import argparse

import jax
import numpy as np

from jaxplan import exact_error_rate, normal_error_rate, rollouts_needed, simulate_error_rate
from jaxplan.error_rates.arguments import MAX_ROLLOUTS, Arguments
from jaxplan.host.report import aligned

DEFAULT_ROLLOUTS = (16, 64, 256)
DEFAULT_TRIALS = 200_000


def register(commands: "argparse._SubParsersAction") -> None:
    """Adds this command and its options to the command line."""
    parser = commands.add_parser(
        "error-rate",
        help="find how often rollouts choose the wrong candidate",
        usage="%(prog)s P P [P ...] [--rollouts N [N ...]] [--target RATE] [options]",
        description="Each candidate gets N rollouts and the one with the most successes is chosen, "
        "ties at random. Print the chance that it is not a best one, or the N that is needed.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "probabilities",
        metavar="P",
        type=float,
        nargs="+",
        help="each candidate's chance of success in one rollout",
    )
    parser.add_argument(
        "--rollouts",
        metavar="N",
        type=int,
        nargs="+",
        action="extend",
        help="rollouts for each candidate; without this or --target, "
        + " ".join(map(str, DEFAULT_ROLLOUTS)),
    )
    parser.add_argument(
        "--target",
        metavar="RATE",
        type=float,
        nargs="+",
        action="extend",
        help="print the fewest rollouts whose error rate is at most this, such as 0.05",
    )
    parser.add_argument(
        "--tolerance",
        metavar="GAP",
        type=float,
        default=0.0,
        help="a candidate this close to the best counts as right (default 0)",
    )
    parser.add_argument(
        "--trials",
        metavar="COUNT",
        type=int,
        default=DEFAULT_TRIALS,
        help=f"simulated trials for each row (default {DEFAULT_TRIALS})",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the simulation (default 0)")


def run(arguments: argparse.Namespace) -> None:
    """Prints the error rates, the rollouts needed, or both."""
    _check(arguments)
    chances, tolerance = np.array(arguments.probabilities), arguments.tolerance
    shown = ", ".join(map(str, arguments.probabilities))
    lines = [f"Success probabilities {shown}" + (f"; tolerance {tolerance}" if tolerance else "")]
    if arguments.rollouts or not arguments.target:
        rollouts = np.array(arguments.rollouts or DEFAULT_ROLLOUTS)
        lines += ["", f"Chance of a wrong choice ({arguments.trials:,} simulated trials a row):"]
        lines += rates_table(chances, rollouts, tolerance, arguments.trials, arguments.seed)
    if arguments.target:
        lines += ["", "Rollouts needed for each candidate:"]
        lines += needed_table(chances, np.array(arguments.target), tolerance)
    print("\n".join(lines), flush=True)


def rates_table(
    chances: np.ndarray, rollouts: np.ndarray, tolerance: float, trials: int, seed: int
) -> list[str]:
    """The error rate three ways, beside the noise in the gap between the best two candidates."""
    variances = chances * (1 - chances)
    gap_errors = np.sqrt(variances[np.argsort(chances)[-2:]].sum() / rollouts)
    normal = normal_error_rate(chances, variances, rollouts, tolerance=tolerance)
    exact = exact_error_rate(chances, rollouts, tolerance=tolerance)
    simulated = simulate_error_rate(
        jax.random.key(seed), chances, rollouts, num_trials=trials, tolerance=tolerance
    )
    columns = (gap_errors, normal, exact, simulated.rate, simulated.low, simulated.high)
    rows = [("rollouts", "standard error of gap", "normal", "exact", "simulated", "95% interval")]
    for count, (error, approximate, rate, *sampled) in zip(
        rollouts, np.transpose(columns), strict=True
    ):
        seen, low, high = (_digits(each, 3) for each in sampled)
        figures = (f"{error:.3f}" if error >= 0.01 else f"{error:.2g}", _digits(approximate, 3))
        rows.append((f"{count:,}", *figures, _digits(rate, 6), seen, f"{low} to {high}"))
    return list(aligned(rows, to_the_right=0))


def needed_table(chances: np.ndarray, targets: np.ndarray, tolerance: float) -> list[str]:
    """The fewest rollouts that meet each target, and the exact rate that they give."""
    needed = np.asarray(rollouts_needed(chances, targets, tolerance=tolerance))
    rates = exact_error_rate(chances, np.minimum(needed, MAX_ROLLOUTS), tolerance=tolerance)
    rows = [("target", "rollouts", "exact")]
    for target, count, rate in zip(targets, needed, np.asarray(rates), strict=True):
        shown = f"{count:,.0f}" if count <= MAX_ROLLOUTS else f"over {MAX_ROLLOUTS:,}"
        rows.append((str(target), shown, _digits(rate, 6)))
    return list(aligned(rows, to_the_right=1))


def _check(arguments: argparse.Namespace) -> None:
    """Applies the library's checks under the names that the user typed."""
    if len(arguments.probabilities) < 2:
        raise ValueError("give the success probabilities of at least two candidates")
    if not 0 <= arguments.seed < 2**63:
        raise ValueError(f"--seed must be from 0 to 2^63 - 1; found {arguments.seed}")
    checks = Arguments()
    checks.probabilities("success probabilities", arguments.probabilities, None)
    checks.tolerance(arguments.tolerance)
    checks.count("--trials", arguments.trials)
    for count in arguments.rollouts or ():
        checks.count("--rollouts", count, MAX_ROLLOUTS)
    for target in arguments.target or ():
        checks.fraction("--target", target)


def _digits(rate: float, digits: int) -> str:
    return f"{rate:#.{digits}g}" if rate else "0"
