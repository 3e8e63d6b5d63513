"""What operators may ask a master. Each class is checked at the HTTP API, and again where it is served.

Nodes name an operation by its class, so those names and their fields must outlive a release.
A field's description is also the remedy for a bad value.
"""

from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args

from msgspec import UNSET, Meta, Struct, UnsetType

from kerolox.node.broker.topics import MAX_QUEUES
from kerolox.node.operations import results as answers
from kerolox.protocol.limits import MAX_GROUP_LENGTH, MAX_PROPERTIES_BYTES, MAX_TOPIC_LENGTH

A = TypeVar("A")

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000
MAX_WAIT_MS = 30_000
MAX_CURSOR_LENGTH = 65_536  # It holds a place in each replica group.
LAST = 2**63 - 1


def _name(kind: str, max_length: int) -> Meta:
    description = f"Give a {kind}'s name: up to {max_length} letters, digits, '%', '|', '_' and '-'"
    return Meta(pattern=r"^[A-Za-z0-9%|_-]+$", max_length=max_length, description=description)


TopicName = Annotated[str, _name("topic", MAX_TOPIC_LENGTH)]
GroupName = Annotated[str, _name("group", MAX_GROUP_LENGTH)]
ReplicaGroupName = Annotated[str, _name("replica group", MAX_GROUP_LENGTH), Meta(examples=["broker-a"])]
Offset = Annotated[int, Meta(ge=0, le=LAST)]
Span = tuple[Offset, Offset]  # In a queue: the first, and the one after the last.
Limit = Annotated[
    int, Meta(ge=1, le=MAX_LIMIT, description=f"Ask for 1 to {MAX_LIMIT} rows, and follow `next` for more")
]
Cursor = Annotated[str, Meta(max_length=MAX_CURSOR_LENGTH, description="Pass back the last page's `next`")]
QueueId = Annotated[int, Meta(ge=0, lt=MAX_QUEUES, description="Give a queue's number; the first is 0")]
QueueCount = Annotated[int, Meta(ge=1, le=MAX_QUEUES, description=f"Give 1 to {MAX_QUEUES:,} queues")]
BodyLimit = Annotated[
    int, Meta(ge=0, le=LAST, description="Give a number of bytes, to cut longer bodies short")
]
DryRun = Annotated[bool, Meta(description="Give true to see what would change, and change nothing")]
Key = Annotated[
    str,
    Meta(
        pattern="^[^ ]+$",
        max_length=MAX_PROPERTIES_BYTES,
        description="Give one key or id, with no space; in a URL, write + as %2B",
    ),
]
POSITIONS = "Give earliest, latest, an offset, -10 for ten before the end, an ISO 8601 time, or 15m"
PositionText = Annotated[
    str, Meta(min_length=1, max_length=64, description=POSITIONS, examples=["earliest", "-2", "1", "15m"])
]


class Question(Struct, Generic[A], kw_only=True):
    """It only reads, so it may be asked again of the next master."""


class Order(Question[A], kw_only=True):
    """It writes, so it reaches a master at most once."""

    dry_run: DryRun = False


class Paged(Question[A], kw_only=True):
    limit: Limit = DEFAULT_LIMIT
    cursor: Cursor = ""


def answer_type(question: type[Question[Any]]) -> Any:
    return get_args(question.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class ListTopics(Paged[answers.TopicPage], kw_only=True):
    system: Annotated[bool, Meta(description="Give true to include system and retry topics")] = False


class ShowTopic(Question[answers.TopicDetail], kw_only=True):
    topic: TopicName


class CreateTopic(Order[answers.TopicSummary], kw_only=True):
    name: TopicName
    queues: QueueCount = 8
    read_queues: QueueCount | UnsetType = UNSET
    write_queues: QueueCount | UnsetType = UNSET
    readable: bool = True
    writable: bool = True


class ChangeTopic(Order[answers.TopicChange], kw_only=True):
    topic: TopicName
    queues: QueueCount | UnsetType = UNSET
    read_queues: QueueCount | UnsetType = UNSET
    write_queues: QueueCount | UnsetType = UNSET
    readable: bool | UnsetType = UNSET
    writable: bool | UnsetType = UNSET


class DeleteTopic(Order[answers.TopicDeletion], kw_only=True):
    topic: TopicName


class ListQueues(Paged[answers.QueuePage], kw_only=True):
    topic: TopicName


class ListGroups(Paged[answers.GroupPage], kw_only=True):
    pass


class ShowGroup(Question[answers.GroupDetail], kw_only=True):
    group: GroupName


class ListOffsets(Paged[answers.OffsetPage], kw_only=True):
    group: GroupName
    topic: TopicName | UnsetType = UNSET


class Seek(Order[answers.MovedOffsets], kw_only=True):
    group: GroupName
    topic: TopicName
    to: PositionText | Annotated[int, Meta(ge=-(10**15), le=10**15)]
    replica_group: ReplicaGroupName | UnsetType = UNSET
    queue: QueueId | UnsetType = UNSET


class DeleteGroup(Order[answers.GroupDeletion], kw_only=True):
    group: GroupName


class ListFates(Paged[answers.FatePage], kw_only=True):
    topic: TopicName
    queue: QueueId
    queue_offset: Offset
    tag: str | None


class Origin(NamedTuple):
    """What the copies that failures make of a message say of it."""

    unique_key: str
    topic: str
    id: str


class FindRetries(Question[answers.FatePage], kw_only=True):
    origin: Origin
    groups: list[GroupName]


class FollowParked(Question[answers.ParkedState], kw_only=True):
    ticket: Offset
    unique_key: str
    topic: str


class SpanDeadLetters(Question[answers.DeadLetterSpans], kw_only=True):
    group: GroupName
    start: PositionText = "earliest"
    until: PositionText = "latest"


class WhichResent(Question[answers.QueueOffsets], kw_only=True):
    group: GroupName
    offsets: list[Offset]


class ResendDeadLetters(Order[answers.Resent], kw_only=True):
    group: GroupName
    spans: list[Span]
    again: bool


class ListHazards(Paged[answers.HazardPage], kw_only=True):
    pass


class ListSamples(Question[answers.Samples], kw_only=True):
    since_ms: Annotated[Offset, Meta(description="Give a time, to get only the later samples")] = 0


class Listing(Paged[answers.RecordPage], kw_only=True):
    max_body_bytes: BodyLimit | UnsetType = UNSET


class ListMessages(Listing, kw_only=True, rename={"start": "from"}):
    topic: TopicName
    key: Key | UnsetType = UNSET
    unique_id: Key | UnsetType = UNSET
    replica_group: ReplicaGroupName | UnsetType = UNSET
    queue: QueueId | UnsetType = UNSET
    start: PositionText = "earliest"
    until: PositionText = "latest"


class Tail(Listing, kw_only=True, rename={"start": "from"}):
    topic: TopicName
    start: PositionText = "latest"
    tag: Annotated[str, Meta(max_length=1024, description="Give a tag, or several joined by ||")] = "*"
    wait_ms: Annotated[
        int, Meta(ge=0, le=MAX_WAIT_MS, description=f"Wait 0 to {MAX_WAIT_MS:,} ms for a first message")
    ] = 10_000


class Search(Listing, kw_only=True):
    q: Annotated[
        str,
        Meta(
            min_length=1,
            max_length=MAX_PROPERTIES_BYTES,
            description="Give an offsetMsgId, a unique id or a key",
        ),
    ]
    topic: TopicName | UnsetType = UNSET
