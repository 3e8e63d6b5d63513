"""What a replica must do, given the controller's word on its group."""

from enum import Enum
from typing import NamedTuple

from kerolox.protocol.errors import KeroloxError
from kerolox.replication.controller.state import GroupState


class Role(Enum):
    IDLE = "idle"
    MASTER = "master"
    SLAVE = "slave"


class Assignment(NamedTuple):
    role: Role
    epoch: int = 0
    master: str = ""


class ControllerBehind(KeroloxError):
    """The controller has forgotten an election that this replica has seen."""


def assignment_for(group: GroupState | None, name: str, incarnation: str, highest_epoch: int) -> Assignment:
    if group is None or group.master is None:
        return Assignment(Role.IDLE)
    if group.epoch < highest_epoch:
        raise ControllerBehind(
            f"the controller has {group.name} in epoch {group.epoch}, but this node has seen epoch "
            f"{highest_epoch}. Nothing was cut. The other nodes were probably restored from an older backup; "
            "keep this data directory safe"
        )
    if group.master != name:
        return Assignment(Role.SLAVE, group.epoch, group.master)
    if group.incarnation == incarnation:
        return Assignment(Role.MASTER, group.epoch, name)
    # We were master before a restart, which may have lost bytes that slaves hold. That takes a new epoch.
    return Assignment(Role.IDLE)
