"""Warnings and stats over all replica groups."""

from bisect import bisect_right
from collections.abc import Iterator

from msgspec.structs import replace

from kerolox.node.cluster.fan_out.joining import by_name, noting
from kerolox.node.cluster.replica_groups import ReplicaGroups
from kerolox.node.operations import requests
from kerolox.node.operations.results import ClusterWarning, Sample, Samples, WarningPage

SAMPLE_LASTS_MS = 2500  # Masters take theirs about once a second, each at its own moment.

_OF_MEMBERS = ("different_subscriptions", "duplicate_client_id")  # Every replica group sees the same.


async def warnings(groups: ReplicaGroups, request: requests.ListWarnings) -> WarningPage:
    return await by_name(
        groups,
        request,
        lambda name, page: ((row.group or "", (name, row)) for row in page.warnings),
        _distinct,
    )


def _distinct(of_one_group: list[tuple[str, ClusterWarning]]) -> Iterator[ClusterWarning]:
    first_to_tell: dict[tuple[str, str | None], str] = {}
    for replica_group, warning in of_one_group:
        if warning.code not in _OF_MEMBERS:
            yield replace(warning, cause=f"in {replica_group}, {warning.cause}")
        elif first_to_tell.setdefault((warning.code, warning.topic), replica_group) == replica_group:
            yield warning


async def samples(groups: ReplicaGroups, request: requests.ListSamples) -> Samples:
    """At the times of the master that has been one longest. Latencies are the slowest group's."""
    replies = await groups.ask_all(replace(request, since_ms=max(0, request.since_ms - SAMPLE_LASTS_MS)))
    series = [each.samples for each in replies.require_any() if each.samples]
    longest = next((each for each in series if len(each) + 1 >= max(map(len, series))), [])
    times = [sample.time_ms for sample in longest if sample.time_ms > request.since_ms]
    return noting(replies, Samples([_sum_at(time_ms, series) for time_ms in times]))


def _sum_at(time_ms: int, series: list[list[Sample]]) -> Sample:
    ends = ((each, bisect_right(each, time_ms, key=lambda sample: sample.time_ms)) for each in series)
    parts = [each[end - 1] for each, end in ends if end and each[end - 1].time_ms > time_ms - SAMPLE_LASTS_MS]

    def slowest(latencies_ms: list[float | None]) -> float | None:
        return max((each for each in latencies_ms if each is not None), default=None)

    return Sample(
        time_ms,
        sent_per_s=round(sum(part.sent_per_s for part in parts), 1),
        delivered_per_s=round(sum(part.delivered_per_s for part in parts), 1),
        bytes_per_s=round(sum(part.bytes_per_s for part in parts), 1),
        latency_p50_ms=slowest([part.latency_p50_ms for part in parts]),
        latency_p99_ms=slowest([part.latency_p99_ms for part in parts]),
        lag_messages=sum(part.lag_messages for part in parts),
    )
