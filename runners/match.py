"""Plays saved policies against each other, from both seats, and rates them.

python -m runners.match --policies=runs/first,runs/second,random --games=1000
"""

import collections
import contextlib
import itertools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from absl import flags
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import runners.run_experiment  # noqa: F401 (It registers what a policy's bindings name.)
from agents import Policy, load_policy
from agents.errors import InputError
from agents.multi_agent import game
from agents.settings import Count, Limit, Natural, Range, Seed, normalise
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.factories import Factory
from runners.environments.spec import Episode
from runners.experiment import playing
from runners.experiment.building import opponents
from runners.experiment.building.opponents import RANDOM
from runners.experiment.evaluation import Evaluation, EvaluationMode
from runners.gin_config import parsing
from runners.reports import ratings
from runners.run_spec import tasks
from runners.support import command

__all__ = ["match"]

Contestant = Policy | str | os.PathLike[str]
_Games = Annotated[Count, Range(lambda x: x % 2 == 0, "that is even"), Limit(10_000_000)]
# A run's own seeds and an evaluation's have other second words.
_STREAM = 4
_COMPILED_ENVS, _OPENING_MOVES, _MOSTLY = 256, 2, 0.9
_OUTCOMES = ("wins", "draws", "losses")
_AGAINST_RANDOM = "create_pettingzoo_environment.against_random"


def match(
    policies: Sequence[Contestant] | Mapping[str, Contestant],
    games: int = 1000,
    seed: int = 0,
    simulations: int | Sequence[int] = 0,
    opening_moves: int | None = None,
    gin_bindings: Sequence[str] = (),
    imports: Sequence[str] = (),
    evaluation_mode: EvaluationMode = "greedy",
    environment: Factory | None = None,
) -> dict[str, Any]:
    """Returns what `--json` prints. It leaves gin's config as it is.

    A dict gives the policies their names. `environment` makes a game that gin cannot name.
    """
    games, seed = normalise("--games", _Games, games), normalise("--seed", Seed, seed)
    opening_moves = normalise("--opening_moves", Natural | None, opening_moves)
    mode = normalise("--evaluation_mode", EvaluationMode, evaluation_mode)
    parsing.import_all(imports)
    counts = [simulations] if isinstance(simulations, int) else list(simulations)
    names, loaded = _load(policies, counts)
    host = next((own for own in loaded.values() if own.origin), next(iter(loaded.values())))
    own_bindings = parsing.as_lines(gin_bindings)
    all_seats = [f"{_AGAINST_RANDOM} = False"] * (_environment(host).get(_AGAINST_RANDOM) == "True")
    reopened = playing.reopen(host, [*all_seats, *own_bindings], imports, factory=environment)
    with reopened as (_, builder, max_steps):
        spec = builder.spec_of(opened := builder.open())
        actions: Any = spec.action_space
        name = dict(spec.identity)["name"]
        if not game.is_game(spec.observation_space) or len(actions) != 2:
            raise InputError(
                f"A match needs a game of two players, and {name} is none. "
                "Name a policy of such a game first, or choose one with --gin_bindings."
            )
        teams = {own: opponents.seated(policy, spec, own) for own, policy in loaded.items()}
        if not (own_bindings or environment):
            _check_one_game(loaded)
        num_envs = _COMPILED_ENVS if isinstance(opened, CompiledEnvironment) else 1

        def play(team: Policy, opponent: Policy | None, opening: int) -> list[Episode]:
            evaluation = Evaluation(
                opponents.match(team.agent, opponent, opening),
                builder,
                episodes=games,
                num_envs=num_envs,
                max_steps=max_steps,
                mode=mode,
            )
            return evaluation.run(team.params, [seed, _STREAM])

        pairs = []
        for first, second in itertools.combinations(names, 2):
            first, second = (first, second) if first in teams else (second, first)
            pair = teams[first], teams.get(second)
            episodes = play(*pair, opening := opening_moves or 0)
            if opening_moves is None and pair[1] and (opening := _opening_for(episodes)):
                episodes = play(*pair, opening)
            result = _result(episodes, sorted(actions))
            pairs.append({"policy": first, "opponent": second, **result, "opening_moves": opening})
    anchor = next((own for own in names if own not in teams), names[0])
    return {"game": name, "pairs": pairs, "ratings": _rated(names, anchor, pairs)}


def _load(policies: Any, simulations: list[int]) -> tuple[list[str], dict[str, Policy]]:
    """Returns all the names, and the policies without the random player."""
    if not isinstance(policies, Mapping):
        listed = policies.split(",") if isinstance(policies, str) else list(policies)
        names = [
            f"policy {index}" if isinstance(own, Policy) else os.fspath(own).strip()
            for index, own in enumerate(listed)
        ]
        given = [
            own if isinstance(own, Policy) else n for n, own in zip(names, listed, strict=True)
        ]
        if len(simulations) == len(names):
            names = [
                f"{name} ({count} simulations)" if names.count(name) > 1 else name
                for name, count in zip(names, simulations, strict=True)
            ]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"--policies lists {repeated[0]} twice. List it once, or give each entry its own "
                "--simulations."
            )
        policies = dict(zip(names, given, strict=True))
    if len(policies) < 2 or not all(policies):
        raise InputError(
            f"--policies needs two or more of runs, policy files and {RANDOM!r}, between commas."
        )
    if len(simulations) not in (1, len(policies)):
        raise InputError(
            f"--simulations has {len(simulations)} numbers for {len(policies)} policies. Give one "
            "for each, or one for all that can search."
        )
    loaded = {
        name: own if isinstance(own, Policy) else load_policy(own)
        for name, own in policies.items()
        if own != RANDOM
    }
    if len(policies) - len(loaded) > 1:
        raise InputError(f"--policies lists {RANDOM} twice. List each once.")
    for name, policy in loaded.items():
        if frozen := policy.agent.frozen_players:
            raise InputError(
                f"{name} has a frozen policy as {frozen[0]}, whose games are not its learner's. To "
                "have the learner take both seats, save it alone: team[player].save(file)."
            )
    if len(simulations) > 1:
        counts = dict(zip(policies, simulations, strict=True))
        simulations = [counts.pop(name) for name in loaded]
        if any(counts.values()):
            raise InputError(f"{RANDOM} has no search to give simulations to. Give it 0.")
    searching = opponents.give_simulations(loaded, simulations)
    return list(policies), dict(zip(loaded, searching, strict=True))


def _environment(policy: Policy) -> dict[str, str]:
    return dict(policy.origin.get("environment") or {})


def _check_one_game(policies: Mapping[str, Policy]) -> None:
    """Two games may have the same spaces."""
    known = {name: tasks.chosen(_environment(policy)) for name, policy in policies.items()}
    known = {name: own for name, own in known.items() if own}
    for (first, ours), (second, theirs) in itertools.pairwise(known.items()):
        if ours != theirs:
            raise InputError(
                f"{second} was trained on {theirs}, but {first} on {ours}. Leave one out, or "
                "choose the game for all with --gin_bindings."
            )


def _opening_for(episodes: list[Episode]) -> int:
    """Two policies that mostly repeat one game from each seat show little, so chance starts it."""
    endings = collections.Counter((own.length, *own.info.values()) for own in episodes)
    if sum(count for _, count in endings.most_common(2)) < _MOSTLY * len(episodes):
        return 0
    return min(_OPENING_MOVES, min(own.length for own in episodes) // 3)


def _result(episodes: list[Episode], players: list[str]) -> dict[str, Any]:
    """The higher return wins."""
    returns = np.array([[own.info[game.keyed("return", n)] for n in players] for own in episodes])
    seats, rows = np.array(opponents.own_seats(episodes, len(players))), np.arange(len(episodes))
    ours, theirs = returns[rows, seats], returns[rows, 1 - seats]

    def counted(among: Any) -> dict[str, Any]:
        outcomes = {"wins": ours > theirs, "draws": ours == theirs, "losses": ours < theirs}
        counts = {name: int(happened[among].sum()) for name, happened in outcomes.items()}
        return {**counts, "mean_return": float(ours[among].mean())}

    by_seat = {name: counted(seats == place) for place, name in enumerate(players)}
    return {**counted(rows), "by_seat": by_seat}


def _rated(names: list[str], anchor: str, pairs: list[dict[str, Any]]) -> dict[str, Any]:
    results = {
        (names.index(own["policy"]), names.index(own["opponent"])): [own[k] for k in _OUTCOMES]
        for own in pairs
    }
    rows = ratings.fit(results, names.index(anchor)).tolist()
    rated = {
        n: dict(zip(("elo", "low", "high"), row, strict=True))
        for n, row in zip(names, rows, strict=True)
    }
    return dict(sorted(rated.items(), key=lambda item: -item[1]["elo"]))


def show(result: dict[str, Any]) -> None:
    def table(names: Sequence[str], numbers: Sequence[str]) -> Table:
        columns = [Column(name, overflow="fold") for name in names]
        columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
        return Table(*columns, box=None, pad_edge=False)

    pairs = table(["Policy", "Opponent"], ["Wins", "Draws", "Losses", "Return", "Opening"])
    for own in result["pairs"]:
        numbers = *(f"{own[key]:,}" for key in _OUTCOMES), f"{own['mean_return']:.3f}"
        pairs.add_row(
            Text(own["policy"]), Text(own["opponent"]), *numbers, str(own["opening_moves"])
        )
    rated = table(["Policy"], ["Elo", "95% interval"])
    for name, own in result["ratings"].items():
        interval = (
            "fixed" if own["low"] == own["high"] else f"{own['low']:.0f} to {own['high']:.0f}"
        )
        rated.add_row(Text(name), f"{own['elo']:.0f}", interval)
    console = Console(width=None if sys.stdout.isatty() else 1_000, highlight=False)
    console.print(Text(f"Games of {result['game']}, half from each seat."), pairs, "", rated)


def _main() -> None:
    given = flags.FLAGS
    try:
        simulations = [int(text) for text in given.simulations]
    except ValueError:
        raise InputError("--simulations takes whole numbers, such as 64 or 64,0,0.") from None
    # An environment's own prints would spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr if given.json else sys.stdout):
        result = command.call_with_flags(
            match, simulations=simulations, imports=command.imports(), environment=None
        )
    print(json.dumps(result)) if given.json else show(result)


if __name__ == "__main__":
    # Defined here, so that a script can import this module beside another command.
    flags.DEFINE_list("policies", [], "Runs' folders, policy files and 'random', between commas.")
    flags.DEFINE_integer("games", 1000, "For each pair, half from each seat. Default: 1000.")
    flags.DEFINE_integer("seed", 0, "Decides the games. Default: 0.")
    flags.DEFINE_list("simulations", ["0"], "For each move: one number, or one for each policy.")
    flags.DEFINE_integer(
        "opening_moves", None, "Random first moves. Default: 2 if a pair's games repeat, else 0."
    )
    flags.DEFINE_string("evaluation_mode", "greedy", "'sample' draws actions from the policies.")
    command.define_environment_flags()
    flags.DEFINE_bool("json", False, "Print one JSON object.")
    command.run(_main, __doc__)
