"""A trace of some steps, and a summary of where their time went."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from data_pipeline.errors import UserError
from mpdl_jax.settings.config import Config
from mpdl_jax.terminal import err, printable, warn

Profile = bool | tuple[int, int]  # The first and the last step.
STEPS, SETTLING = 3, 2  # The first steps of a process, and of the dual stage, compile.
STEP, PHASE = "mpdl step", "mpdl: "
Span = tuple[float, float]


def profiled_steps(profile: Profile, config: Config, first: int) -> range:
    """By default three steady ones, of the dual stage if it is long enough. `first` is the next step to be trained."""
    last = config.training.steps
    if not isinstance(profile, bool):
        if not 1 <= profile[0] <= profile[1] <= last:
            raise UserError(f"--profile needs steps within 1-{last}, the earlier first.")
        if profile[0] < first:
            warn(f"The steps before {first} are done, so they are not traced.")
        return range(max(profile[0], first), profile[1] + 1)
    starts = (max(first, config.method.freeze_steps + 1) + SETTLING, first + SETTLING)
    start = next((step for step in starts if step + STEPS - 1 <= last), max(first, last - STEPS + 1))
    return range(start, min(start + STEPS, last + 1)) if profile else range(0)


@contextmanager
def tracing(folder: Path, steps: range) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would record every call, and slow the host several times over.
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        yield
    if jax.process_index() == 0:
        lines = summary(max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime), len(steps))
        err.print(
            "\n".join(
                [f"Steps {steps[0]} to {steps[-1]}, in ms a step:", *lines, printable(f"The trace is in {folder}.")]
            )
        )


def summary(trace: Path, steps: int) -> list[str]:
    phases, programs = defaultdict(list), defaultdict(list)
    for event in (
        e
        for plane in jax.profiler.ProfileData.from_file(str(trace)).planes
        for line in plane.lines
        for e in line.events
    ):
        if event.name.startswith((STEP, PHASE)):
            phases[event.name.removeprefix(PHASE)].append((event.start_ns, event.end_ns))
        elif module := dict(event.stats).get("hlo_module"):
            programs[module.removeprefix("jit_")].append((event.start_ns, event.end_ns))

    def rows(title: str, whole: list[Span], parts: dict[str, list[Span]]) -> list[str]:
        times = sorted(((_covered(spans), f"  {name}") for name, spans in parts.items()), reverse=True)
        return [f"  {name:<40}{time / 1e6 / steps:9.1f}" for time, name in [(_covered(whole), title), *times]]

    every = [span for spans in programs.values() for span in spans]
    return rows("the host, with its waits", phases.pop(STEP, []), phases) + rows("the devices, busy", every, programs)


def _covered(spans: Iterable[Span]) -> float:
    """What overlaps counts once."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
