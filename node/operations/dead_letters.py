"""Send a group's dead letters to it again, and remember which have been.

Invariant: a letter's mark follows its new copy in the log. A failover can lose the mark and keep
the copy, so that the letter may be sent twice, but a marked letter has always been sent.
"""

from collections.abc import Iterable, Mapping

from kerolox.node.broker.errors import OutcomeUnknown, Refusal
from kerolox.node.broker.pace import Pace
from kerolox.node.broker.topics import resent_table
from kerolox.node.operations import requests, results
from kerolox.node.operations.context import Context
from kerolox.node.operations.positions import parse_position
from kerolox.protocol.limits import DEAD_LETTER_PREFIX, RETRY_PREFIX
from kerolox.protocol.record import Record
from kerolox.store import Change, Delete, Put
from kerolox.store.log.parked_records import Message

BLOCK_LETTERS = 1024
MAX_RESENT_LETTERS = 256  # They are staged in one turn of the loop.
MAX_RESENT_BYTES = 4 * 2**20  # The last letter may go past it.


class Marks:
    """One bit for each re-sent letter, by its queue offset. Each entry of the table is a block, in hex."""

    def __init__(self, context: Context, group: str) -> None:
        self._name = resent_table(DEAD_LETTER_PREFIX + group)
        self._blocks: Mapping[str, str] = context.state.table(self._name)

    def __contains__(self, offset: int) -> bool:
        block, bit = divmod(offset, BLOCK_LETTERS)
        return bool(self._bits(block) >> bit & 1)

    def count(self, start: int, stop: int) -> int:
        total = 0
        for block in map(int, self._blocks):
            low, high = (min(max(0, end - block * BLOCK_LETTERS), BLOCK_LETTERS) for end in (start, stop))
            total += (self._bits(block) % (1 << high) >> low).bit_count()
        return total

    def next_unmarked(self, offset: int) -> int:
        block, bit = divmod(offset, BLOCK_LETTERS)
        while not (clear := (~self._bits(block) % (1 << BLOCK_LETTERS)) >> bit):
            block, bit = block + 1, 0
        return block * BLOCK_LETTERS + bit + (clear & -clear).bit_length() - 1

    def adding(self, offsets: Iterable[int], first_kept: int) -> list[Change]:
        """The blocks of letters that have expired go at the same time."""
        blocks: dict[int, int] = {}
        for block, bit in (divmod(offset, BLOCK_LETTERS) for offset in offsets):
            blocks[block] = blocks.get(block, self._bits(block)) | 1 << bit
        return [
            *(Put(self._name, str(block), f"{bits:x}") for block, bits in blocks.items()),
            *(Delete(self._name, key) for key in self._blocks if int(key) < first_kept // BLOCK_LETTERS),
        ]

    def _bits(self, block: int) -> int:
        return int(self._blocks.get(str(block), "0"), 16)


def count_dead_letters(context: Context, group: str) -> int:
    """Those that have not been re-sent."""
    first, end = context.reads.bounds(DEAD_LETTER_PREFIX + group, 0)
    return end - first - Marks(context, group).count(first, end)


class DeadLetters:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known = context.known_groups

    async def span(self, request: requests.SpanDeadLetters, pace: Pace) -> results.DeadLetterSpans:
        context, group = self._context, request.group
        positions = [parse_position(text, context.host.wall_ms()) for text in (request.start, request.until)]
        if not context.catalog.stored(context.state, DEAD_LETTER_PREFIX + group):
            await self._known.load(pace)
            self._known.require(group)  # Letters outlive their group.
        reader = context.reader(DEAD_LETTER_PREFIX + group, pace)
        start, stop = [await reader.locate(0, position, requests.LAST) for position in positions]
        stop = max(start, stop)
        resent = Marks(context, group).count(start, stop)
        return results.DeadLetterSpans([results.DeadLetterSpan(context.replica_group, start, stop, resent)])

    async def which_resent(self, request: requests.WhichResent, pace: Pace) -> results.QueueOffsets:
        marks = Marks(self._context, request.group)
        return results.QueueOffsets([offset for offset in request.offsets if offset in marks])

    async def resend(self, request: requests.ResendDeadLetters, pace: Pace) -> results.Resent:
        context, group = self._context, request.group
        reader = context.reader(DEAD_LETTER_PREFIX + group, pace)
        letters: list[Record] = []
        rest, size_bytes = list(request.spans), 0
        while rest and size_bytes < MAX_RESENT_BYTES and len(letters) < MAX_RESENT_LETTERS:
            (start, stop), (first, end) = rest[0], reader.bounds(0)
            start, stop = max(start, first), min(stop, end)
            if not request.again:
                start = Marks(context, group).next_unmarked(start)
            if start >= stop:
                del rest[0]
                continue
            run = await reader.read(0, start, min(stop - start, MAX_RESENT_LETTERS - len(letters)))
            letters += [letter for letter, _ in run]
            size_bytes += sum(len(data) for _, data in run)
            rest[0] = (start + len(run), stop)
            if pace.page_is_due:
                break
        marks = Marks(context, group)  # Another request may have marked some while we read.
        letters = [letter for letter in letters if request.again or letter.queue_offset not in marks]
        if letters and not request.dry_run:
            offsets = (letter.queue_offset for letter in letters)
            self._stage(group, letters, marks.adding(offsets, reader.bounds(0)[0]))
        return results.Resent(len(letters), [(start, stop) for start, stop in rest if start < stop])

    def _stage(self, group: str, letters: list[Record], marks: list[Change]) -> None:
        appender, writer = self._context.appender, self._context.appender.writer()
        began_at = writer.end
        try:
            for letter in letters:
                copy = Message.of(letter)._replace(topic=RETRY_PREFIX + group, reconsume_times=0)
                self._context.scheduler.put(copy, None)
            appender.change(marks)
        except Refusal as refusal:
            if writer.end > began_at:
                raise OutcomeUnknown(refusal.error, refusal.cause) from None
            raise
