"""A trainer's settings to and from their message, for the client and the server."""

from collections.abc import Mapping
from typing import Any

from gausscore.errors import InvalidArgument
from gausscore.training import check_similarity
from gausscore.v1 import scoring_pb2, tensor_service_pb2
from gausscore.v1.messages import enum_code, enum_name
from gausscore.v1.training_service_pb2 import TrainerSettings

_ENUMS = {"similarity": scoring_pb2.Similarity, "loss": tensor_service_pb2.LossKind}
_ADVICE = {"negatives": 'a whole number, or "all"', "seed": "a whole number from 0 to 2**64 - 1"}


def write_settings(settings: Mapping[str, Any]) -> TrainerSettings:
    """The message of those settings that it has a field for, and that are not None."""
    message = TrainerSettings()
    for name, field in TrainerSettings.DESCRIPTOR.fields_by_name.items():
        if (value := settings.get(name)) is None:
            continue
        if name == "similarity":
            check_similarity(value)
        if name in _ENUMS:
            setattr(message, name, enum_code(_ENUMS[name], value, name))
        elif name == "negatives" and isinstance(value, str) and value == "all":
            message.all_negatives = True
        else:
            try:
                setattr(message, name, bool(value) if field.type == field.TYPE_BOOL else value)
            except (TypeError, ValueError, OverflowError):
                advice = _ADVICE.get(name, "a number" if field.type == field.TYPE_DOUBLE else "a whole number")
                raise InvalidArgument(f"{name} is {value!r:.80}; it must be {advice}", name) from None
    return message


def read_settings(message: TrainerSettings) -> dict[str, Any]:
    """The settings that are set, as users type them."""
    settings = {field.name: value for field, value in message.ListFields()}
    for name in _ENUMS.keys() & settings.keys():
        settings[name] = enum_name(_ENUMS[name], settings[name], name)
    if settings.pop("all_negatives", False):
        settings["negatives"] = "all"
    return settings
