"""Where a loader is in its training run, and the state that saves this.

A run reads one endless sequence of samples. A pass is the part of it that one `for` loop over a
loader with `epochs` reads. Everything here is arithmetic, so any step is found in constant time.
"""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, model_validator

from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader.sampling import Numbers, WeightedSampler
from corpusmill.loader.token_file import same_content


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class KnownFile(_Frozen):
    """A file that the run has had at some time. Its index in `State.files` is its permanent number.

    The number seeds the file's shuffle, so its order survives when other files come and go.
    """

    name: str
    identity: list[str]


class Blend(_Frozen):
    """The files and weights that have been in force since sample `since`."""

    files: list[int]  # Their numbers, in the order of `TokenLoader.files`.
    weights: list[Fraction]  # They sum to one.
    since: int = 0
    used_before: list[int]  # By number, the samples that each known file had given until then.

    def sample(self, samples: Numbers, sampler: WeightedSampler | None = None) -> tuple[Numbers, Numbers]:
        """The number of each sample's file, and how many samples that file has given before it."""
        choices, ordinals = (sampler or WeightedSampler(self.weights)).sample(samples - self.since)
        numbers = np.array(self.files, np.int64)[choices]
        return numbers, ordinals + np.array(self.used_before, np.int64)[numbers]

    def used(self, samples: int) -> list[int]:
        """By number, how many of the run's first `samples` each known file has given."""
        given = dict(
            zip(self.files, WeightedSampler(self.weights).counts(samples - self.since), strict=False)
        )
        return [before + given.get(number, 0) for number, before in enumerate(self.used_before)]


class Position(_Frozen):
    """A point between two steps, with the settings that decide all steps after it."""

    step: NonNegativeInt = 0
    samples: int = 0  # The next sample.
    epoch: NonNegativeInt = 0  # The number of the pass, as `set_epoch` counts.
    pass_start: int = 0  # The pass's first sample.
    pass_length: int | None  # In samples. None is endless.
    passes_differ: bool = False  # Each pass takes the next samples, instead of the same ones again.
    step_size: int  # The samples of all ranks together.
    drop_last: bool
    blend: Blend

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        if self.samples < self.pass_start:
            raise ValueError("samples lies before the start of its pass")
        return self

    @property
    def pass_end(self) -> int:
        return sys.maxsize if self.pass_length is None else self.pass_start + self.pass_length

    @property
    def steps_left(self) -> int:
        """In this pass."""
        if self.pass_length is None:
            return sys.maxsize if self.blend.files else 0
        return self._steps_in(max(self.pass_end - self.samples, 0))

    def start_of(self, epoch: int) -> Self:
        """The start of another pass. Its step is counted as if the passes between were read whole."""
        ahead, length = epoch - self.epoch, self.pass_length or 0
        step = self.step + self.steps_left + (ahead - 1) * self._steps_in(length)
        start = self.pass_start
        if self.passes_differ:
            # A pass that was shortened at a resume may already have gone beyond its end.
            beyond = max(self.samples - self.pass_end, 0) if ahead > 0 else 0
            start += ahead * length + beyond
        return self.replace(step=max(step, 0), samples=start, epoch=epoch, pass_start=start)

    def in_pass(self, epoch: int) -> Self:
        """Where `set_epoch` moves to: this position if it lies in that pass, and otherwise the pass's start."""
        position = self.replace(passes_differ=True)
        return position if epoch == self.epoch else position.start_of(epoch)

    def after(self, steps: int) -> Self:
        """The position so many steps later. The end of a pass still belongs to that pass."""
        steps_a_pass = self._steps_in(self.pass_length or 0)
        if steps > self.steps_left and steps_a_pass:
            passes, into_pass = divmod(steps - self.steps_left - 1, steps_a_pass)
            return self.start_of(self.epoch + 1 + passes).after(into_pass + 1)
        steps = min(steps, self.steps_left)
        samples = min(self.samples + steps * self.step_size, max(self.pass_end, self.samples))
        return self.replace(step=self.step + steps, samples=samples)

    def before_step(self, step: int) -> Self:
        """The position from which this step is read, so never the end of a pass."""
        position = self.after(step - self.step)
        return position if position.steps_left else position.start_of(position.epoch + 1)

    def _steps_in(self, samples: int) -> int:
        return samples // self.step_size if self.drop_last else -(-samples // self.step_size)


class State(_Frozen):
    """What `state_dict` gives, but with the fields of `position` at the top level there."""

    version: Literal[2] = 2
    files: list[KnownFile]
    seq_len: int
    seed: int
    shuffle: bool
    position: Position
    history: list[Position] = []  # The run's start, and each earlier point at which its settings changed.

    def as_dict(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json")
        position: dict[str, Any] = fields.pop("position")
        return fields | position

    def moved_to(self, position: Position) -> Self:
        """The state at another position. Its history grows only by what it could not have predicted."""
        history = [earlier for earlier in self.history if earlier.step < position.step]
        now = self.position
        if now.step < position.step and not (
            history and history[-1].before_step(now.step) == now.before_step(now.step)
        ):
            history.append(now)
        return self.replace(position=position, history=history)

    def before_step(self, step: int) -> Position:
        return next(at for at in (self.position, *self.history[::-1]) if at.step <= step).before_step(step)


def resume(saved: Mapping[str, Any], fresh: State, *, remix: bool) -> State:
    """Where a loader goes on from a saved state. `fresh` is what it would start from without one."""
    state = _parse(saved, fresh)
    for key in ("seq_len", "seed", "shuffle"):
        if getattr(state, key) != getattr(fresh, key):
            raise SettingsError(
                f"The state was saved with {key}={getattr(state, key)}, and this loader has "
                f"{getattr(fresh, key)}. Use the same, or start without the state."
            )
    old, new = state.position, fresh.position
    position = old.replace(pass_length=new.pass_length, step_size=new.step_size, drop_last=new.drop_last)
    files = [state.files[number] for number in old.blend.files]
    changed = _missing_from(files, fresh.files) | _missing_from(fresh.files, files)
    before, now = ([float(weight) for weight in at.blend.weights] for at in (old, new))
    if not changed and before == now:
        blend = old.blend.replace(weights=new.blend.weights)  # Version 1 saved them rounded.
        return state.replace(position=position.replace(blend=blend))
    if remix:
        return _remixed(state.replace(position=position), fresh)
    hint = "pass remix=True to go on with the new mix, or start without the state."
    if changed:
        raise OutputError(
            f"The files have changed since this state was saved: {', '.join(sorted(changed))}. "
            f"Restore them, {hint}"
        )
    raise SettingsError(
        f"The state was saved with weights={before}, and this loader has {now}. Use the same, {hint}"
    )


def _remixed(state: State, fresh: State) -> State:
    """Sample from here on by the files and weights of `fresh`."""
    position, known = state.position, list(state.files)
    numbers: list[int] = []
    for file in fresh.files:
        matches = [
            number
            for number, other in enumerate(state.files)
            if number not in numbers and same_content(file.identity, other.identity)
        ]
        if matches:  # There are several only among duplicates of one file.
            numbers.append(min(matches, key=lambda number: known[number].name != file.name))
        else:
            numbers.append(len(known))
            known.append(file)
    removed = set(position.blend.files) - set(numbers)
    for name in {known[number].name for number in removed} & {new.name for new in known[len(state.files) :]}:
        warnings.warn(f"{name} has changed since the state was saved, so it is read anew.", stacklevel=4)
    used, used_before_pass = position.blend.used(position.samples), position.blend.used(position.pass_start)
    blend = Blend(
        files=numbers,
        weights=fresh.position.blend.weights,
        since=position.samples,
        used_before=used + [0] * (len(known) - len(used)),
    )
    # The pass's length no longer includes the removed files, so what they gave must not count against it.
    pass_start = position.pass_start + sum(used[number] - used_before_pass[number] for number in removed)
    return state.replace(files=known, position=position.replace(blend=blend, pass_start=pass_start))


def _parse(saved: Mapping[str, Any], fresh: State) -> State:
    try:
        if saved["version"] == 1:
            return _from_version_1(saved, fresh.position)
        return State.model_validate({**saved, "position": dict(saved)})
    except (KeyError, TypeError, ValueError) as error:
        raise SettingsError(
            "This is not a TokenLoader state of version 1 or 2. Give what state_dict() returned."
        ) from error


def _from_version_1(saved: Mapping[str, Any], start: Position) -> State:
    """Version 1 has no step count, so its steps are taken to have had this loader's size."""
    count = len(saved["files"])
    weights = [_simplest_fraction(weight) for weight in saved["weights"]]
    start = start.replace(blend=Blend(files=list(range(count)), weights=weights, used_before=[0] * count))
    position = dict(start) | {"samples": saved["samples"], "step": -(-saved["samples"] // start.step_size)}
    return State.model_validate({**saved, "version": 2, "position": position, "history": [start]})


def _simplest_fraction(share: float) -> Fraction:
    """Undo the rounding of a share: 0.7 was 7/10."""
    guesses = (Fraction(share).limit_denominator(1 << bits) for bits in range(64))
    return next((guess for guess in guesses if float(guess) == share), Fraction(share))


def _missing_from(files: Iterable[KnownFile], others: Sequence[KnownFile]) -> set[str]:
    """The names of the files whose content none of the others has."""
    return {
        file.name
        for file in files
        if not any(same_content(file.identity, other.identity) for other in others)
    }
