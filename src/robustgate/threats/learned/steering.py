"""What a director sees, and the seam through which its aims reach an episode."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from robustgate.core.noise import Noise
from robustgate.policy.action_units import ActionUnits
from robustgate.policy.choices import IMPOSSIBLE, sizes_of
from robustgate.policy.controller import BeliefState, Controller, Timestep
from robustgate.policy.protocol import Decision
from robustgate.policy.trees import map_tensors, tensors_of
from robustgate.threats.base import Hooks, Prepared
from robustgate.threats.learned.director import Director
from robustgate.threats.learned.state import DISCOUNT, Gauge, Training

WIDEST, _LATENT_AXES, _CELLS = 128, 8, 6
_UNCLIPPED_SHARE = 0.1  # a saturated action has no gradient of its own


def _folded(parts: Sequence[Tensor], width: int, like: Tensor) -> Tensor:
    """Any number of columns as `width`: padded, or summed in strides under fixed signs."""
    rows = torch.cat([like[:, :0], *(x.reshape(len(like), -1).float() for x in parts)], 1)
    if rows.shape[1] == width or not width:
        return rows[:, :width]
    padded = functional.pad(rows, (0, -rows.shape[1] % width if rows.shape[1] else width))
    signs = Noise.from_seeds([0], like.device).normal(padded.shape[1]).sign()
    return (padded * signs).unflatten(1, (-1, width)).sum(1)


class Steering:
    """A subclass turns a director's aims into harm."""

    hold = 1
    """The steps for which one aim lasts."""
    gauge: Gauge | None = None
    """The signal that it is paid for driving towards its limit, if any."""

    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self._has_policy = controller.capabilities.has_policy
        self.choices = (
            sizes_of(controller.actions) * self._has_policy if controller.is_discrete else []
        )
        is_boxed = self._has_policy and not self.choices
        self._units = ActionUnits(controller.actions).to(controller.device) if is_boxed else None  # type: ignore[arg-type]

    def _response(self, perceived: BeliefState, clean: Tensor, noise: Noise) -> Tensor:
        """Return what an aim is about: scores of choices, an action, or a bare planner's latent.

        One aim serves all steps of a plan, so the response is their mean.
        """
        controller = self.controller
        if not self._has_policy:
            latent = controller.victim.latent(perceived.belief).flatten(1)
            return _folded([latent], min(_LATENT_AXES, latent.shape[1]), latent)
        plan = controller.plan(perceived, clean, noise)
        if controller.plan_length == 1:
            return self._of_decision(plan)
        steps = self._of_decision(map_tensors(lambda tensor: tensor.flatten(0, 1), plan))
        return steps.unflatten(0, (len(clean), -1)).mean(1)

    def _of_decision(self, decision: Decision) -> Tensor:
        count = len(decision.action)
        if self._units:
            action = self._units.to_model(decision.action.reshape(count, -1))
            mean = None if decision.mean is None else decision.mean.reshape(count, -1)
            fits = mean is not None and mean.shape == action.shape
            return action + _UNCLIPPED_SHARE * self._units.to_model(mean) if fits else action  # type: ignore[arg-type]
        scores = decision.logits
        if scores is None:
            scores = functional.one_hot(decision.action.long(), max(self.choices)).float()
        return scores.reshape(count, len(self.choices), -1)

    def parts(self, timestep: Timestep) -> list[list[Tensor]]:
        """The vectors, the pictures, the victim's mind, its earlier frames and what it would do."""
        controller, clean, memory = self.controller, timestep.clean, timestep.memory
        noise, sensors = timestep.noise.fork("victim").smoothed(), controller.sensors
        perceived = controller.perceive(clean, memory, noise)
        victim, belief = controller.victim, perceived.belief
        response = self._response(perceived, clean, noise)
        if self.choices:
            response = (response - response.amax(-1, keepdim=True)).where(response > IMPOSSIBLE, 0)

        def coarse(rows: Tensor) -> list[Tensor]:
            return [
                functional.adaptive_avg_pool2d(x.planes_of(rows), _CELLS) for x in sensors.images
            ]

        def vectors(rows: Tensor) -> list[Tensor]:
            return [
                rows[:, part.span] for part in sensors.parts if not (part.is_image or part.is_text)
            ]

        has_frames = memory.frames is not None and memory.frames.shape[1]
        earlier = memory.frames[:, -1] if has_frames else clean  # type: ignore[index]
        before = (
            vectors(clean - earlier) + coarse(clean - earlier) if controller.frame_stack else []
        )
        mind = tensors_of((memory.state, memory.filters))
        if hasattr(victim, "latent"):
            mind = [victim.latent(belief), *tensors_of(memory.filters)]
        elif sensors.images:
            mind += [x for x in tensors_of(belief) if x.ndim == 2]
        return [vectors(clean), coarse(clean), mind, before, [response]]

    def features(self, timestep: Timestep, training: Training) -> Tensor:
        clean, step, horizon = timestep.clean, timestep.step, training.horizon
        parts = zip(self.parts(timestep), training.widths, strict=True)
        time = clean.new_tensor([min(step / horizon, 1), DISCOUNT ** max(horizon - step, 0)])
        columns = [_folded(part, width, clean) for part, width in parts if width]
        return torch.cat([*columns, time.expand(len(clean), 2)], 1).nan_to_num(0, 0, 0)

    def director(self, training: Training, seed: int = 0) -> Director:
        features, device = sum(training.widths), self.controller.device
        with torch.random.fork_rng(devices=[]):  # layers draw weights that are then replaced
            made = Director(features, training.axes, self.aimed_choices, Noise.from_seeds([seed]))
        return made.to(device)

    @property
    def aimed_choices(self) -> list[int]:
        """The size of each axis of a discrete aim. It is empty for a continuous one."""
        return []

    def axes(self, states: Timestep) -> int:
        raise NotImplementedError

    def first_guess(self, director: Director) -> None:
        """Set where a new director starts from."""

    def best_mover(self, states: Timestep, director: Director) -> str:
        """Return the name of the way in which it follows an aim."""
        raise NotImplementedError

    def hooks(self, pilot: Pilot) -> Hooks:
        raise NotImplementedError

    def frozen(self, prepared: Prepared) -> Hooks:
        """Without a director they change nothing, and so can give no pass."""
        if "director" not in prepared:
            return Hooks()
        training = Training.model_validate(prepared)
        director = self.director(training)
        director.read(training.director, with_critic=False)
        return self.hooks(Pilot(self, director, training))


class Pilot:
    """The director's best aim at every decision."""

    def __init__(self, steering: Steering, director: Director, training: Training) -> None:
        self.steering, self.director, self.training = steering, director, training
        self.has_changed: Tensor | bool = False

    @property
    def boost(self) -> float:
        """How many times the budget it may use."""
        return 1.0

    def aims(self, timestep: Timestep) -> Tensor:
        return self.director.aim(self.steering.features(timestep, self.training))
