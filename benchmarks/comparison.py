"""What the brokers' turns add up to: tables, and ratios held against their targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from benchmarks.load import BATCHES, PIPELINED, PULLS, SHAPES, SINGLE, SPREAD, Turn
from benchmarks.report import MIB, say, spread, table, verdict

DELIVERY, JAVA = "delivery", "java"
LOADS = {
    **{shape.name: shape.title for shape in SHAPES},
    JAVA: "Java producer to consumer",
    DELIVERY: "Send to delivery, paced",
}
REPLICAS = {1: "One replica", 3: "Three replicas"}


@dataclass
class Results:
    broker: str
    warm_up_s: float
    turns: dict[str, list[Turn]] = field(default_factory=dict)  # By load.
    turns_short_of_replicas: int = 0
    peak_memory_bytes: int = 0
    pulled_from_disk_bytes: int = 0  # Of a backlog that should have been in the page cache.
    idle_cores: list[float] = field(default_factory=list)  # What it took during the other's turns.


class Comparison(NamedTuple):
    replicas: int
    durable: bool
    ours: Results
    theirs: Results | None
    fair: bool  # RocketMQ was fully warmed up.


class Target(NamedTuple):
    title: str
    figures: Callable[[Results], list[float]]  # One for each turn.
    by_replicas: dict[int, float]
    is_ceiling: bool = False
    durable: bool = True

    def is_met(self, replicas: int, ratio: float) -> bool:
        return ratio <= self.by_replicas[replicas] if self.is_ceiling else ratio >= self.by_replicas[replicas]


def _rates(load: str) -> Callable[[Results], list[float]]:
    return lambda results: [turn.rate for turn in results.turns.get(load, ())]


def _tails(load: str) -> Callable[[Results], list[float]]:
    return lambda results: [turn.p99_ms for turn in results.turns.get(load, ())]


TARGETS = (
    Target("Rate of sends, 4×16", _rates(PIPELINED.name), {1: 3.5, 3: 2.5}),
    Target("Rate of sends, 64×1", _rates(SPREAD.name), {1: 2, 3: 2}),
    Target("Rate of sends, 1×1", _rates(SINGLE.name), {1: 2, 3: 3}),
    Target("Rate of batches of 32", _rates(BATCHES.name), {1: 2, 3: 1.3}),
    Target("Rate of pulls of 32", _rates(PULLS.name), {1: 2, 3: 1.5}),
    Target("Rate of async sends, 4×16", _rates(PIPELINED.name), {1: 1.5, 3: 1.5}, durable=False),
    Target("Rate through the Java client", _rates(JAVA), {1: 1.2, 3: 1.2}),
    Target("p99 of sends, 4×16", _tails(PIPELINED.name), {1: 0.7, 3: 0.7}, is_ceiling=True),
    Target("p99 of send to delivery", _tails(DELIVERY), {1: 0.7, 3: 0.7}, is_ceiling=True),
    Target(
        "Anonymous memory", lambda results: [results.peak_memory_bytes], {1: 0.1, 3: 0.1}, is_ceiling=True
    ),
)


def ratios_of(target: Target, comparisons: Sequence[Comparison]) -> dict[int, list[float]]:
    """Kerolox's figure over RocketMQ's, for each pair of turns, by replicas."""
    return {
        each.replicas: [
            ours / theirs for ours, theirs in zip(figures, target.figures(each.theirs), strict=True)
        ]
        for each in comparisons
        if each.theirs and each.durable == target.durable and (figures := target.figures(each.ours))
    }


def report_targets(comparisons: Sequence[Comparison]) -> None:
    fair = all(comparison.fair for comparison in comparisons)

    def cells(target: Target, ratios: dict[int, list[float]]) -> Iterator[str]:
        for replicas in REPLICAS:
            found, bound = (
                ratios.get(replicas),
                f"{'≤' if target.is_ceiling else '≥'} {target.by_replicas[replicas]:g}",
            )
            yield spread(found, ".2f") if found else ""
            yield f"{bound}: {verdict(target.is_met(replicas, median(found)))}" if found and fair else bound

    rows = [
        [each.title, *cells(each, ratios)] for each in TARGETS if (ratios := ratios_of(each, comparisons))
    ]
    if rows:
        say("### As a multiple of RocketMQ")
        table(["", *(cell for title in REPLICAS.values() for cell in (title, "Target"))], rows)
        if not fair:
            say("RocketMQ was not fully warmed up, so these ratios flatter Kerolox, and no target is judged.")


def report_turns(comparison: Comparison) -> None:
    sides = [side for side in (comparison.ours, comparison.theirs) if side]
    say(f"### {REPLICAS[comparison.replicas]}{'' if comparison.durable else ', async'}")
    head = [
        "Load",
        "Broker",
        "Messages a second",
        "p50, ms",
        "p99, ms",
        "CPU, µs a message",
        "The generator's",
    ]
    table(
        [*head, "Refused"],
        (
            _row(LOADS[load], side.broker, side.turns[load])
            for load in comparison.ours.turns
            for side in sides
        ),
    )
    head = ["Broker", "Warm-up, s", "Most anonymous memory, MiB", "Cores used in the other's turns"]
    head += ["Turns that ended with a replica out of sync", "Read from disk during pulls, MiB"]
    table(head, map(_conditions, sides))


def _row(load: str, broker: str, turns: list[Turn]) -> list[str]:
    return [
        load,
        broker,
        spread([turn.rate for turn in turns], ",.0f"),
        spread([turn.p50_ms for turn in turns], ".1f"),
        spread([turn.p99_ms for turn in turns], ".1f"),
        spread([turn.broker_cpu_us for turn in turns], ".1f"),
        f"{median(turn.generator_cpu_us for turn in turns):.1f}",
        f"{sum(turn.refused for turn in turns):,}",
    ]


def _conditions(side: Results) -> list[str]:
    return [
        side.broker,
        f"{side.warm_up_s:g}",
        f"{side.peak_memory_bytes / MIB:,.0f}",
        f"{median(side.idle_cores):.2f}" if side.idle_cores else "",
        f"{side.turns_short_of_replicas} of {sum(map(len, side.turns.values()))}",
        f"{side.pulled_from_disk_bytes / MIB:,.0f}" if PULLS.name in side.turns else "",
    ]
