"""The scenario: which classes or domains each step adds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..ops import MAX_CLASSES
from ..utils.errors import InputError
from .class_names import find_background, replace_names


@dataclass(frozen=True)
class Step:
    """The classes annotated in a step, background aside, and its domains (none means any)."""

    classes: tuple[str, ...]
    domains: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        """A short description of the step's classes or domains."""
        noun, names = ('domains', self.domains) if self.domains else ('classes', self.classes)
        return ', '.join(names) if len(names) <= 3 else f'{len(names)} {noun}'


@dataclass(frozen=True)
class Scenario:
    """The steps of a run. Datasets, classifier size, metrics and checkpoints all derive from it.

    Attributes:
        classes: Every class, in the dataset's order, which is the order of a saved model's outputs.
        steps: The classes and domains of each step.
        background: The class that unannotated pixels get, if there is one.
        overlapped: Whether a step may use images that contain classes of later steps.
        val_split: The fraction of training images that is held out to replace the validation set.
    """

    classes: tuple[str, ...]
    steps: tuple[Step, ...]
    background: str | None = None
    overlapped: bool = True
    val_split: float = 0.0

    def get_seen_classes(self, step: int) -> tuple[str, ...]:
        """Return the classes learned up to and including ``step``, in training channel order."""
        if step < 0:
            return ()
        names = [name for earlier in self.steps[: step + 1] for name in earlier.classes]
        return tuple(dict.fromkeys(names if self.background is None else [self.background, *names]))

    def get_new_classes(self, step: int) -> tuple[str, ...]:
        """Return the classes that ``step`` adds."""
        return self.get_seen_classes(step)[len(self.get_seen_classes(step - 1)) :]

    def get_future_classes(self, step: int) -> tuple[str, ...]:
        """Return the classes that the steps after ``step`` add."""
        return self.get_seen_classes(len(self.steps) - 1)[len(self.get_seen_classes(step)) :]

    def get_class_groups(self, step: int) -> dict[str, tuple[str, ...]]:
        """Group the non-background classes up to ``step``: step 0 only, later steps only, or both."""
        first = self.steps[0].classes
        later = dict.fromkeys(name for s in self.steps[1 : step + 1] for name in s.classes)
        return {
            'base': tuple(name for name in first if name not in later),
            'new': tuple(name for name in later if name not in first),
            'overlapping': tuple(name for name in first if name in later),
        }

    def has_unlabeled_old_classes(self, step: int) -> bool:
        """Whether some old class goes unannotated in the masks of ``step``."""
        annotated = {self.background, *self.steps[step].classes}
        return not annotated.issuperset(self.get_seen_classes(step - 1))

    @property
    def domains(self) -> tuple[str, ...]:
        """Every domain, in the order of arrival."""
        return tuple(dict.fromkeys(name for step in self.steps for name in step.domains))

    def declare_background(self, name: str) -> 'Scenario':
        """Return the scenario with the class ``name`` as its background, not as a step's class."""
        steps = tuple(
            replace(step, classes=tuple(other for other in step.classes if other != name))
            for step in self.steps
        )
        return replace(self, steps=steps, background=name)

    def rename_classes(self, new_names: Mapping[str, str]) -> 'Scenario':
        """Return the scenario with the classes that are keys of ``new_names`` renamed."""
        return replace(
            self,
            classes=replace_names(self.classes, new_names),
            steps=tuple(
                replace(s, classes=replace_names(s.classes, new_names)) for s in self.steps
            ),
            background=replace_names([self.background], new_names)[0],
        )

    def find_mismatch(self, trained: 'Scenario', step: int) -> str | None:
        """Describe how ``trained`` differs from this scenario up to ``step``; None if it does not."""
        if step >= len(self.steps):
            return (
                f'it has trained steps 0 to {step}, but the scenario ends at {len(self.steps) - 1}'
            )
        background, seen = find_background([self.background or '']), trained.get_seen_classes(step)
        # Release 0.3.0 took most spellings of the background for an ordinary class.
        if background and trained.background is None and background in seen:
            migrated = trained.declare_background(background)
            if seen[0] == background and not self.find_mismatch(migrated, step):
                return None
            return f'it has {background} as an ordinary class, so set scenario.background=None'
        for index in range(step + 1):
            for field in ('classes', 'domains'):
                actual, expected = (getattr(s.steps[index], field) for s in (trained, self))
                if set(actual) != set(expected):
                    return f'its step {index} {describe_difference(actual, expected)}'
        for field in ('background', 'overlapped', 'val_split'):
            actual, expected = getattr(trained, field), getattr(self, field)
            if actual != expected:
                return f'it was trained with {field}={actual!r}, but the scenario has {expected!r}'
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, for checkpoints and results."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> 'Scenario':
        """The inverse of :meth:`to_dict`."""
        steps = tuple(Step(tuple(s['classes']), tuple(s['domains'])) for s in data['steps'])
        return cls(**{**data, 'classes': tuple(data['classes']), 'steps': steps})


def describe_difference(actual: Sequence[str], expected: Sequence[str]) -> str:
    """Describe which names ``actual`` has in excess of ``expected``, and which it lacks."""
    clauses = []
    if extra := [name for name in actual if name not in expected]:
        clauses.append(f"has {', '.join(extra)}, which the scenario's does not")
    if missing := [name for name in expected if name not in actual]:
        clauses.append(f'lacks {", ".join(missing)}')
    return ' and '.join(clauses)


def parse_scenario(
    classes: Sequence[str],
    steps: str | Sequence[Any],
    order: Sequence[int | str] | None = None,
    domains: Sequence[str] | None = None,
    background: bool | int | str | None = 'auto',
    overlapped: bool = True,
    val_split: float | bool = 0.0,
) -> Scenario:
    """Build a scenario from a config's ``scenario`` settings (see docs/scenarios.md).

    Args:
        classes: The dataset's class names. Elsewhere a class is its name or its index here.
        steps: ``'15-1'`` (15 at first, then 1 at a time), ``'joint'``, or one entry per step: a
            list of classes, or a dict with ``classes`` and ``domains``.
        order: The order in which ``'15-1'`` takes the classes; by default the dataset's.
        domains: If given, ``'15-1'`` cuts this list and every step annotates every class.
        background: ``'auto'`` takes the class whose name is a usual spelling of background; True
            takes class 0.
        overlapped: Whether a step may use images that contain classes of later steps.
        val_split: The fraction of training images to hold out; True means 0.2.
    """
    names = tuple(classes)
    if not 0 < len(set(names)) == len(names) <= MAX_CLASSES:
        raise InputError(
            f'The dataset needs 1 to {MAX_CLASSES} classes with different names, but it has '
            f'{len(names)} classes and {len(set(names))} names: check its metainfo.'
        )
    background_name = _resolve_background(names, background)
    objects = tuple(name for name in names if name != background_name)

    def resolve_classes(entries: Sequence[int | str], option: str) -> tuple[str, ...]:
        resolved = [_resolve_class_name(names, entry, option) for entry in entries]
        if len(set(resolved)) < len(resolved):
            raise InputError(f'{option} lists {max(resolved, key=resolved.count)} twice.')
        return tuple(name for name in resolved if name != background_name)

    ordered = objects if order is None else resolve_classes(order, 'scenario.order')
    if not isinstance(steps, list | tuple):
        if domains is None:
            parsed = [Step(chunk) for chunk in _split_by_pattern(str(steps), ordered, 'classes')]
        else:
            parsed = [
                Step(ordered, chunk)
                for chunk in _split_by_pattern(str(steps), tuple(domains), 'domains')
            ]
    elif order is not None or domains is not None:
        raise InputError(
            "scenario.order and scenario.domains go with steps such as '15-1', not with a list of steps."
        )
    else:
        parsed = []
        for index, entry in enumerate(steps):
            option = f'scenario.steps[{index}]'
            entry = entry if isinstance(entry, Mapping) else {'classes': entry}
            if unknown := set(entry) - {'classes', 'domains', 'train', 'val'}:
                raise InputError(
                    f'{option} has {min(unknown)!r}; it takes classes, domains, train and val.'
                )
            step_classes = resolve_classes(_to_list(entry.get('classes', objects)), option)
            parsed.append(Step(step_classes, tuple(_to_list(entry.get('domains', ())))))
    if not parsed or not all(step.classes for step in parsed):
        raise InputError(
            'scenario.steps needs at least one step, and a class besides the background in each.'
        )
    val_fraction = 0.2 if val_split is True else float(val_split or 0)
    if not 0 <= val_fraction < 1:
        raise InputError(f'scenario.val_split must be a fraction in [0, 1), not {val_split}.')
    return Scenario(names, tuple(parsed), background_name, bool(overlapped), val_fraction)


def _to_list(value: Any) -> Sequence:
    return [value] if isinstance(value, str | int) else value


def _resolve_background(names: tuple[str, ...], option: bool | int | str | None) -> str | None:
    if option == 'auto':
        return find_background(names)
    if option is None or option is False:
        return None
    return _resolve_class_name(names, 0 if option is True else option, 'scenario.background')


def _resolve_class_name(names: tuple[str, ...], entry: int | str, option: str) -> str:
    if isinstance(entry, int) and 0 <= entry < len(names):
        return names[entry]
    if isinstance(entry, str) and entry in names:
        return entry
    raise InputError(
        f'{option} names the class {entry!r}, but the dataset has only 0 to {len(names) - 1}: '
        f'{", ".join(names)}.'
    )


def _split_by_pattern(pattern: str, items: tuple[str, ...], noun: str) -> list[tuple[str, ...]]:
    if pattern == 'joint':
        return [items]
    match = re.fullmatch(r'([1-9]\d*)-([1-9]\d*)', pattern)
    if not match:
        raise InputError(f"scenario.steps must be like '15-1', 'joint' or a list, not {pattern!r}.")
    first, later = int(match[1]), int(match[2])
    if first >= len(items) or (len(items) - first) % later:
        raise InputError(
            f'scenario.steps={pattern!r} does not divide the {len(items)} {noun} (a background '
            'does not count): choose numbers that do, or list the steps.'
        )
    return [items[:first], *(items[i : i + later] for i in range(first, len(items), later))]
