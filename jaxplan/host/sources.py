"""Finds the model that a command names: a CSV file, an example or a Gymnasium environment."""

import ast
import contextlib
import inspect
import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxplan import examples
from jaxplan.host.csv_model import read_csv
from jaxplan.models.mdp import MDP

_WORDS = {"true": True, "false": False, "none": None}


def load_model(name: str, settings: Sequence[str], **csv_options: str) -> MDP:
    """The model called `name`.

    Args:
        name: a path, an example's name or a Gymnasium id. A file that exists comes first.
        settings: `NAME=VALUE` arguments for the example or the environment.
        **csv_options: keywords for `read_csv`.
    """
    options = dict(map(_option, settings))
    if _is_file(name):
        if options:
            raise ValueError(f"--option is for examples and environments, but {name} is a file")
        return read_csv(name, **csv_options)
    if csv_options:
        raise ValueError(f"--{next(iter(csv_options))} is for CSV files; there is no file {name}")
    if name in examples.BY_NAME:
        return _example(name, options)
    return _environment(name, options)


def _is_file(name: str) -> bool:
    if os.path.exists(name):
        return not (os.path.isdir(name) and name in examples.BY_NAME)
    return not re.fullmatch(r"[\w-]*|.*-v\d+", name)


def _option(setting: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in setting.partition("="))
    if not (equals and name.isidentifier()):
        raise ValueError(f"--option must be NAME=VALUE, such as is_rainy=True; found {setting!r}")
    try:
        return name, _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return name, text


def _require_flags(build: Callable[..., Any], options: dict[str, Any]) -> None:
    """Refuses text for a flag, since Python would take even "no" to be true."""
    for name, parameter in inspect.signature(build).parameters.items():
        if isinstance(parameter.default, bool) and options.get(name, False) not in (True, False):
            raise ValueError(f"--option {name} must be True or False; found {options[name]!r}")


def _example(name: str, options: dict[str, Any]) -> MDP:
    build = examples.BY_NAME[name]
    _require_flags(build, options)
    try:
        mdp = build(**options)
    except (TypeError, AttributeError) as error:
        known = ", ".join(inspect.signature(build).parameters) or "none"
        raise ValueError(f"cannot make {name}: {error}; its options are: {known}") from None
    if mdp.batch_shape:
        raise ValueError(f"these options make a batch of {name} models; give one value for each")
    return mdp


def _environment(name: str, options: dict[str, Any]) -> MDP:
    unknown = f"{name!r} is not a file or an example ({', '.join(examples.BY_NAME)})"
    try:
        import gymnasium
    except ImportError:
        raise ValueError(
            f"{unknown}, and a Gymnasium id needs Gymnasium: python -m pip install gymnasium"
        ) from None
    with warnings.catch_warnings(action="ignore"):
        try:
            env = gymnasium.make(name, **options)
        except gymnasium.error.NameNotFound as error:
            raise ValueError(f"{unknown}, and Gymnasium says: {error}") from None
        except Exception as error:  # An environment's constructor may raise anything.
            raise ValueError(f"cannot make {name}: {type(error).__name__}: {error}") from None
    with contextlib.closing(env):
        _require_flags(type(env.unwrapped), options)
        return MDP.from_gymnasium(env)
