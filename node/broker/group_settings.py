"""What `mqadmin updateSubGroup` has set for a consumer group. A group needs no entry: it has the defaults."""

from collections.abc import Mapping
from typing import Any, TypedDict, cast

from kerolox.node.broker.errors import Invalid, quoted
from kerolox.store import State

GROUP_SETTINGS = "group_settings"
MAX_SET_GROUPS = 100_000


class GroupSettings(TypedDict):
    """Stored and served under RocketMQ's names."""

    consumeEnable: bool
    consumeBroadcastEnable: bool
    notifyConsumerIdsChangedEnable: bool
    retryMaxTimes: int
    retryQueueNums: int
    # The rest are kept for tools to read back.
    consumeFromMinEnable: bool
    consumeMessageOrderly: bool
    consumeTimeoutMinute: int
    brokerId: int
    whichBrokerWhenConsumeSlowly: int
    groupSysFlag: int


DEFAULTS = GroupSettings(
    consumeEnable=True,
    consumeBroadcastEnable=True,
    notifyConsumerIdsChangedEnable=True,
    retryMaxTimes=16,
    retryQueueNums=1,
    consumeFromMinEnable=True,
    consumeMessageOrderly=False,
    consumeTimeoutMinute=15,
    brokerId=0,
    whichBrokerWhenConsumeSlowly=1,
    groupSysFlag=0,
)


def settings_of(state: State, group: str) -> GroupSettings:
    settings: GroupSettings = state.table(GROUP_SETTINGS).get(group, DEFAULTS)
    return settings


def checked_settings(given: Mapping[str, Any]) -> GroupSettings:
    """From a group as RocketMQ writes it. Members that we do not know are dropped."""
    settings: dict[str, Any] = {}
    for name, default in DEFAULTS.items():
        value: Any = given.get(name, default)
        settings[name] = value
        if type(value) is not type(default) or value not in range(2**31):
            wanted = "true or false" if isinstance(default, bool) else "a whole number, 0 or more"
            raise Invalid("bad_field", f"the group's {name} is {quoted(str(value))}", f"Give {wanted}")
    return cast(GroupSettings, settings)
