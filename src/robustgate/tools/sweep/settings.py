"""A sweep file, which is a grid with no thresholds, and the curves that it asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations, product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from robustgate.api.thresholds import Thresholds
from robustgate.checks import closed_loop
from robustgate.checks.cases import blaming, require_units
from robustgate.checks.plan import Adversary
from robustgate.config.base import Count, Index, KeyFault, Listed, Number, Share, Spec, one_of
from robustgate.config.defense import ATTACKERS, OptionalChain, chain_label
from robustgate.config.document import Document, Location, read_document
from robustgate.config.sampling import Floor, Sampling
from robustgate.core.registry import canonical
from robustgate.envs.batch import episode_seed
from robustgate.envs.outcomes import ViolationRule
from robustgate.formats.reading import victim_in
from robustgate.policy.controller import Controller
from robustgate.threats.base import Threat
from robustgate.threats.bounded import WORST, Objective
from robustgate.threats.model import AnyThreat, named_variants, of_kind, require_applicable
from robustgate.threats.schedules import Temporal

ALIASES = {"faults": "attacks", "severities": "budgets"}


class Grid(Spec):
    attacks: Annotated[tuple[AnyThreat, ...], Listed]
    budgets: closed_loop.Curve
    objectives: Annotated[tuple[Objective, ...], Listed] = ("policy",)
    temporal: Annotated[tuple[Temporal, ...], Listed] = (Temporal(name="full"),)
    defenses: Annotated[tuple[OptionalChain, ...], Listed] = ((),)
    attackers: Annotated[tuple[Annotated[str, one_of("attacker", ATTACKERS)], ...], Listed] = (
        ATTACKERS
    )
    seeds: Annotated[tuple[Index, ...], Listed] = (0,)
    episodes: Annotated[Count, Field(ge=2)] = 32
    floor: Floor = 0.0
    worst_return: Number | None = None
    alpha: Share = 0.1
    violation: ViolationRule | None = None

    @model_validator(mode="after")
    def _budgets_fit_the_attacks(self) -> Self:
        for attack in self.attacks:
            for budget in self.budgets:
                attack.require_budget("budgets", budget)
        return self

    @model_validator(mode="after")
    def _seeds_share_no_episode(self) -> Self:
        """The summary pools the seeds, so an episode under two of them would count twice."""
        for first, second in permutations(set(self.seeds), 2):
            gap = (episode_seed(second, 0) - episode_seed(first, 0)) % 2**31
            if gap < self.episodes:
                raise KeyFault(
                    "seeds",
                    f"episode {gap} of seed {first} is episode 0 of seed {second}, so it would "
                    f"count twice. Choose seeds further apart, or at most {gap} `episodes`.",
                )
        return self

    def sampling(self, seed: int) -> Sampling:
        shared = {key: getattr(self, key) for key in ("episodes", "floor", "worst_return")}
        return Sampling(seed=seed, **shared)


@dataclass(frozen=True)
class SweptVictim:
    grid: Grid
    runs: tuple[Thresholds, ...]
    """One for each seed."""


def _as_we_spell_it(
    document: Document, data: Mapping[str, Any], besides: str, at: Location
) -> dict[str, Any]:
    """Faults have severities, where attacks have budgets."""
    spelt: dict[str, Any] = {}
    for written, value in data.items():
        key = ALIASES.get(canonical(written), canonical(written))
        if key in spelt:
            raise document.fault(
                (*at, written), f"{written}: `{key}` is given in two spellings; give one"
            )
        with blaming(document, at, "faults"):
            spelt[key] = of_kind("fault", value) if canonical(written) == "faults" else value
    return {key: value for key, value in spelt.items() if key != besides}


def read_sweep(path: Path) -> dict[str, SweptVictim]:
    document = read_document(path)
    data = document.data
    victims = data.get("victims") if isinstance(data, Mapping) else None
    if not isinstance(victims, Mapping) or not victims:
        raise document.fault(("victims",), "victims: give a mapping from names to victim files")
    shared = _as_we_spell_it(document, data, "victims", ())
    swept = {}
    for name, entry in victims.items():
        at: tuple[Any, ...] = ("victims", str(name))
        has_own = isinstance(entry, Mapping) and "victim" in entry
        own = _as_we_spell_it(document, entry, "victim", at) if has_own else {}
        grid = document.validate(Grid, shared | own, overrides=at)
        for attack in grid.attacks:
            require_units(
                document, attack, shared | own, ["budgets"], at if "budgets" in own else ()
            )
        with blaming(document, at):
            require_applicable(own, grid.attacks)
        spec, source = victim_in(document, entry["victim"] if has_own else entry, at)
        seeds = dict.fromkeys(grid.seeds)
        runs = tuple(Thresholds(str(name), spec, source, grid.sampling(seed)) for seed in seeds)
        swept[str(name)] = SweptVictim(grid, runs)
    with blaming(document, ()):
        require_applicable(shared, [x for victim in swept.values() for x in victim.grid.attacks])
    return swept


@dataclass(frozen=True)
class Curve:
    """One adversary over all the budgets."""

    adversary: Adversary
    attacker: str
    """`oblivious` or `adaptive` to the curve's defense, or `bare`, unaware of what ships too."""

    def columns(self) -> dict[str, Any]:
        each = self.adversary
        return {
            "attack": each.attack.label if each.attack else "",
            "objective": each.objective or "",
            "temporal": each.temporal.label,
            "defense": chain_label(each.defense),
            "attacker": self.attacker,
        }

    def undefended(self) -> Adversary:
        return replace(self.adversary, defense=(), ignores=0)

    def oblivious(self) -> Adversary:
        return replace(self.adversary, ignores=len(self.adversary.defense))


def curves_of(grid: Grid, controller: Controller) -> list[Curve]:
    """Undefended curves come first, since every other is measured against one of them."""
    curves = []
    for defense, attack, temporal in product([(), *grid.defenses], grid.attacks, grid.temporal):
        for aimed, objective in _aims(grid, attack, controller):
            adaptive = Adversary(aimed, objective, temporal, defense)
            _, *ignoring = aimed.ignorable(len(defense), len(defense) + len(controller.filters))
            if len(defense) in ignoring:
                # Measured in any case, because the adaptive attacker is free to play it.
                curves.append(Curve(replace(adaptive, ignores=len(defense)), "oblivious"))
                if "adaptive" in grid.attackers:
                    curves.append(Curve(adaptive, "adaptive"))
            else:
                curves.append(Curve(adaptive, ""))
            bare = [count for count in ignoring if count > len(defense)]
            curves += [Curve(replace(adaptive, ignores=count), "bare") for count in bare]
    return list(dict.fromkeys(curves))


def _aims(grid: Grid, attack: Threat, controller: Controller) -> list[tuple[Threat, str | None]]:
    objectives = [WORST] if WORST in grid.objectives else grid.objectives
    return [
        (variant, aim)
        for objective in objectives
        for variant, aim, _ in named_variants(attack, objective, controller)
    ]
