"""List a group's dead letters, and send them to it again. Each stays in the replica group where it died."""

import asyncio
from collections.abc import Iterable
from itertools import compress
from typing import Annotated, Any

from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from kerolox.admin.http.errors import BadRequest, Conflict
from kerolox.admin.http.messages import IdText, MessageView, require_message, stream_page
from kerolox.admin.http.replies import started_node
from kerolox.node.broker.errors import NoSuchTopic, OutcomeUnknown, Refusal, Unfinished, quoted
from kerolox.node.broker.retry_size import RETRY_TOPIC
from kerolox.node.node import Node
from kerolox.node.operations import requests
from kerolox.node.operations.paging import from_cursor, to_cursor
from kerolox.node.operations.requests import GroupName, PositionText, Span
from kerolox.node.operations.results import ClusterResult, RecordPage
from kerolox.protocol.limits import DEAD_LETTER_PREFIX
from kerolox.protocol.record import Record, decode_records

MAX_IDS = 100
MAX_CURSOR_LENGTH = 16_384  # It travels in a small body, and holds a span for each replica group.
RESEND_S = 2.0  # After this, re-sending all ends its page.

Place = tuple[str, int]  # A replica group, and a queue offset there.
Work = dict[str, list[Span]]  # By replica group.


class DeadLetter(MessageView, kw_only=True):
    original_topic: str | None
    failures: int
    resent: bool


class DeadLetterPage(ClusterResult):
    messages: list[DeadLetter]
    next: str | None


class ListDeadLetters(requests.Listing, kw_only=True, rename={"start": "from"}):
    group: GroupName
    waiting: Annotated[bool, Meta(description="Give true for only those that have not been re-sent")] = False
    start: PositionText = "earliest"
    until: PositionText = "latest"


class Resend(Struct, kw_only=True, rename={"start": "from"}):
    group: GroupName
    ids: (
        Annotated[
            list[IdText],
            Meta(
                min_length=1, max_length=MAX_IDS, description=f"Give the ids of 1 to {MAX_IDS} dead letters"
            ),
        ]
        | UnsetType
    ) = UNSET
    all: Annotated[bool, Meta(description="Give true for every letter within from and until")] = False
    start: PositionText = "earliest"
    until: PositionText = "latest"
    again: Annotated[bool, Meta(description="Give true to include those that have been re-sent before")] = (
        False
    )
    cursor: Annotated[str, Meta(max_length=MAX_CURSOR_LENGTH, description="Pass back the last `next`")] = ""
    dry_run: requests.DryRun = False


class Resending(Struct):
    resent: int
    skipped: int
    next: str | None


async def page(request: web.Request, params: ListDeadLetters) -> web.StreamResponse:
    node = started_node(request)
    found = await _find(node, params)
    places = [
        (group, decode_records(data)[0].queue_offset)
        for group, data in zip(found.replica_groups, found.records, strict=True)
    ]
    marked = await _marked(node, params.group, places)
    if params.waiting:
        kept = [place not in marked for place in places]
        found.records = list(compress(found.records, kept))
        found.replica_groups = list(compress(found.replica_groups, kept))

    def letter_fields(group: str, record: Record) -> dict[str, Any]:
        return {
            "original_topic": record.properties.get(RETRY_TOPIC),
            "failures": record.reconsume_times,
            "resent": (group, record.queue_offset) in marked,
        }

    return await stream_page(request, found, params, letter_fields)


async def _find(node: Node, params: ListDeadLetters) -> RecordPage:
    topic, limit, cursor = DEAD_LETTER_PREFIX + params.group, params.limit, params.cursor
    try:
        return await node.ask(
            requests.ListMessages(
                topic=topic, start=params.start, until=params.until, limit=limit, cursor=cursor
            )
        )
    except NoSuchTopic:  # The topic is made for the first letter.
        await node.ask(
            requests.SpanDeadLetters(group=params.group)
        )  # It refuses a group that does not exist.
        return RecordPage([], None)


async def resend(request: web.Request, params: Resend) -> Resending:
    node = started_node(request)
    if (params.ids is not UNSET) == params.all:
        raise BadRequest("invalid_parameter", "it is not clear which letters", "give either ids or all")
    if not params.all and (params.cursor or (params.start, params.until) != ("earliest", "latest")):
        raise BadRequest("invalid_parameter", "from, until and cursor go with all", "leave them out")
    if params.cursor and params.dry_run:
        raise BadRequest("invalid_parameter", "a dry run has no pages", "leave out the cursor")
    if params.cursor:
        work, letters, marked = from_cursor(params.cursor, Work), 0, 0
    elif params.ids is UNSET:
        work, letters, marked = await _all_letters(node, params)
    else:
        work, letters, marked = await _named_letters(request, params.group, params.ids)
    skipped = 0 if params.again else marked
    if params.dry_run:
        return Resending(letters - skipped, skipped, None)
    resent = await _carry_out(node, params, work)
    return Resending(resent, skipped, to_cursor(work) if work else None)


async def _all_letters(node: Node, params: Resend) -> tuple[Work, int, int]:
    """Their ends are fixed now, so that letters that die again meanwhile do not go round and round."""
    span = requests.SpanDeadLetters(group=params.group, start=params.start, until=params.until)
    spans = (await node.ask(span)).spans
    work: Work = {each.replica_group: [(each.start, each.stop)] for each in spans if each.start < each.stop}
    return work, sum(each.stop - each.start for each in spans), sum(each.resent for each in spans)


async def _named_letters(request: web.Request, group: str, ids: list[str]) -> tuple[Work, int, int]:
    places: dict[Place, None] = {}
    for text in ids:
        replica_group, record, _ = await require_message(request, text)
        if record.topic != DEAD_LETTER_PREFIX + group:
            cause = f"{record.id} is in {quoted(record.topic)}, and is not a dead letter of {quoted(group)}"
            raise Conflict("not_a_dead_letter", cause, "take the ids from that group's dead letters")
        places[replica_group, record.queue_offset] = None
    work = {name: [(offset, offset + 1) for offset in each] for name, each in _by_group(places).items()}
    return work, len(places), len(await _marked(started_node(request), group, places))


async def _marked(node: Node, group: str, places: Iterable[Place]) -> set[Place]:
    marked: set[Place] = set()
    for name, offsets in _by_group(places).items():
        answer = await node.ask(requests.WhichResent(group=group, offsets=offsets), name)
        marked.update((name, offset) for offset in answer.offsets)
    return marked


def _by_group(places: Iterable[Place]) -> dict[str, list[int]]:
    offsets: dict[str, list[int]] = {}
    for name, offset in places:
        offsets.setdefault(name, []).append(offset)
    return offsets


async def _carry_out(node: Node, params: Resend, work: Work) -> int:
    """What is done is taken out of `work`."""
    loop, resent = asyncio.get_running_loop(), 0
    ends_at = loop.time() + RESEND_S
    while work:
        name, spans = next(iter(work.items()))
        step = requests.ResendDeadLetters(group=params.group, spans=spans, again=params.again)
        try:
            answer = await node.ask(step, name)
        except Refusal as refusal:
            if resent or isinstance(refusal, OutcomeUnknown):
                remedy = "Repeat it without `again`, which leaves out those that were re-sent"
                raise Unfinished(refusal.error, refusal.cause, remedy) from None
            raise
        resent += answer.letters
        work[name] = answer.rest
        if not answer.rest:
            del work[name]
        if params.all and loop.time() > ends_at:
            break
    return resent
