"""`python -m jaxplan solve`."""

import argparse
from pathlib import Path

import numpy as np

from jaxplan import examples, solve
from jaxplan.host import output, report
from jaxplan.host.discounts import MAX_DISCOUNTS, parse_discounts
from jaxplan.host.policy_changes import steady_policy
from jaxplan.host.sources import load_model

RTOL = 1e-6
MAX_ACTION_VALUES = 2**26


def register(commands: "argparse._SubParsersAction") -> None:
    """Adds this command and its options to the command line."""
    parser = commands.add_parser(
        "solve",
        help="find the optimal values and policy",
        usage="%(prog)s MODEL --discount D [D ...] [options]",
        description="For one discount, print each state's value and action. For several, print "
        "where the policy changes.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a CSV file of transitions, a Gymnasium id such as Taxi-v4, or an example: "
        + ", ".join(examples.BY_NAME),
    )
    parser.add_argument(
        "--discount",
        metavar="D",
        required=True,
        nargs="+",
        action="extend",
        help="a number (0.99), a list (0.9,0.99) or a range START:STOP:COUNT with both ends "
        f"included (0.5:0.999:1000); at most {MAX_DISCOUNTS:,} in all",
    )
    parser.add_argument("--output", metavar="FILE", type=Path, help="write the full table as CSV")
    parser.add_argument("--all", action="store_true", help="print every change of policy in full")
    parser.add_argument(
        "--option",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="an argument for the environment or example, such as is_rainy=True; may be repeated",
    )
    parser.add_argument("--encoding", help="the CSV file's encoding if not UTF-8, such as cp949")
    parser.add_argument(
        "--decimal", metavar="MARK", choices=[".", ","], help="the CSV file's decimal mark, . or ,"
    )


def run(arguments: argparse.Namespace) -> None:
    """Solves and reports. Raises afterwards if any discount did not converge."""
    discounts = parse_discounts(arguments.discount)
    if arguments.output:
        output.check_destination(arguments.output, arguments.model)
    csv_options = {"encoding": arguments.encoding, "decimal": arguments.decimal}
    given = {name: value for name, value in csv_options.items() if value}
    mdp = load_model(arguments.model, arguments.option, **given)
    most = max(MAX_ACTION_VALUES // (mdp.num_states * mdp.num_actions), 1)
    if len(discounts) > most:
        raise ValueError(
            f"discounts × states × actions is past the limit of {MAX_ACTION_VALUES:,}; "
            f"ask for at most {most:,} discounts with this model"
        )

    solution = solve(mdp, discounts, rtol=RTOL)
    # Before printing, so that a reader who stops early, as `head` does, still gets the file.
    if arguments.output:
        output.write_table(arguments.output, mdp, discounts, solution)
    lines = report.heading(arguments.model, mdp, discounts, solution)
    if len(discounts) == 1:
        values, policy = np.asarray(solution.values)[0], np.asarray(solution.policy)[0]
        lines += report.values_table(mdp, values, policy)
    else:
        policy = steady_policy(mdp, discounts, solution, RTOL)
        lines += report.changes_table(mdp, discounts, policy, arguments.all)
    print("\n".join(lines), flush=True)
    if trouble := report.failure(discounts, solution):
        raise RuntimeError(trouble)
