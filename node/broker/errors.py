"""How a request fails: RocketMQ's code, a stable name, one cause, what became of a write, and a remedy."""

from kerolox.protocol.codes import ERROR, NOT_STORED, OUTCOME, UNKNOWN, RequestCode, ResponseCode
from kerolox.protocol.errors import KeroloxError
from kerolox.protocol.frames import Command

SENDS = frozenset({RequestCode.SEND_MESSAGE, RequestCode.SEND_MESSAGE_V2, RequestCode.SEND_BATCH_MESSAGE})
OPERATE_ONCE = 9001  # Like OPERATE, and only between nodes, for operations that write.
WRITES = SENDS | {
    RequestCode.UPDATE_CONSUMER_OFFSET,
    RequestCode.UPDATE_AND_CREATE_TOPIC,
    RequestCode.DELETE_TOPIC_IN_BROKER,
    OPERATE_ONCE,
}
WRITES |= {
    RequestCode.SEND_REPLY_MESSAGE,
    RequestCode.SEND_REPLY_MESSAGE_V2,
    RequestCode.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP,
    RequestCode.DELETE_SUBSCRIPTIONGROUP,
    RequestCode.INVOKE_BROKER_TO_RESET_OFFSET,
}
WRITES |= {RequestCode.CONSUMER_SEND_MSG_BACK, RequestCode.END_TRANSACTION, RequestCode.RECALL_MESSAGE}
WRITES |= {
    RequestCode.LOCK_BATCH_MQ,
    RequestCode.UNLOCK_BATCH_MQ,
}  # An unlock that was repeated, or overtaken, could free a later lock.
MAX_QUOTED_LENGTH = 140

_FATES = {NOT_STORED: " Nothing was stored.", UNKNOWN: " It may or may not have been stored."}


class Refusal(KeroloxError):
    def __init__(
        self, code: ResponseCode, error: str, cause: str, remedy: str, outcome: str = NOT_STORED
    ) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.code = code
        self.error = error
        self.cause = cause
        self.remedy = remedy
        self.outcome = outcome

    @classmethod
    def from_response(cls, response: Command) -> "Refusal":
        cause, _, remedy = response.remark.removesuffix(".").rpartition(". ")
        outcome = response.fields.get(OUTCOME, NOT_STORED)
        cause = cause.removesuffix(f".{_FATES[outcome][:-1]}")
        return cls(ResponseCode(response.code), response.fields[ERROR], cause, remedy, outcome)

    def response_to(self, request: Command) -> Command:
        fields, fate = {ERROR: self.error}, ""
        if request.code in WRITES:
            fields[OUTCOME], fate = self.outcome, _FATES[self.outcome]
        return request.reply(self.code, fields, remark=f"{self.cause}.{fate} {self.remedy}.")


class NotYet(Refusal):
    """An obstacle that may pass. The request is held, and gets this answer only if its time runs out."""

    def __init__(self, error: str, cause: str, remedy: str) -> None:
        super().__init__(ResponseCode.SERVICE_NOT_AVAILABLE, error, cause, remedy)


def unknown_outcome(error: str, cause: str) -> Refusal:
    """Never codes 10 to 12, which stock clients take for success."""
    return Refusal(ResponseCode.SYSTEM_ERROR, error, cause, "Retry if a duplicate is acceptable", UNKNOWN)


def unknown_request(code: int) -> Refusal:
    cause = f"Kerolox does not serve request code {code}"
    return Refusal(
        ResponseCode.REQUEST_CODE_NOT_SUPPORTED, "not_served", cause, "See the list of requests in its manual"
    )


def invalid(error: str, cause: str, remedy: str) -> Refusal:
    return Refusal(ResponseCode.INVALID_PARAMETER, error, cause, remedy)


def check_name(fault: str | None) -> None:
    """Take the verdict of `topic_name_fault` or `group_name_fault`."""
    if fault:
        cause, _, remedy = fault.rpartition("; ")
        raise invalid("illegal_name", cause, remedy[0].upper() + remedy[1:])


def quoted(text: str) -> str:
    """A client's text, made safe for a remark or a log line."""
    return repr(text[:MAX_QUOTED_LENGTH]) + ("..." if len(text) > MAX_QUOTED_LENGTH else "")
