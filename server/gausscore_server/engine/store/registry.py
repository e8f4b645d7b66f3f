"""The models being served, by name. Only the event loop changes it, so a swap is one assignment."""

import bisect
import logging
import time
from dataclasses import dataclass, field

from gausscore.errors import FailedPrecondition, InvalidArgument, NotFound, quote
from gausscore_server.models.model import Model

log = logging.getLogger(__name__)
MAX_NAME_BYTES = 128
_NAMES_SHOWN = 5


@dataclass
class Resident:
    """A model under its name. `storage` is "disk", "memory" or "temporary"."""

    name: str
    model: Model
    storage: str
    used: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Kept:
    """A version that was displaced, and that a rollback would restore."""

    version: str
    bytes: int
    since: float


def is_valid_name(name: str) -> bool:
    """Whether a name is safe as a file's name in the models folder, and in a log."""
    is_text = len(name) <= MAX_NAME_BYTES and name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES
    return is_text and name[0] != "." and not set(name) & set("/\\")


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise InvalidArgument(
            f"{quote(name)} cannot name a model: use up to {MAX_NAME_BYTES} bytes of printable text,"
            " without a slash, a backslash or a leading dot",
            "name",
        )


class Registry:
    def __init__(self) -> None:
        self.residents: dict[str, Resident] = {}
        self.problems: dict[str, str] = {}
        """Why the file of a model could not be loaded."""
        self.kept: dict[str, Kept] = {}

    def get(self, name: str, version: str = "") -> Resident:
        resident = self.residents.get(name)
        if resident is None:
            hint = self.problems.get(name) or f"it holds {self._names_near(name)}"
            raise NotFound(f"the server has no model {quote(name)}: {hint}", "model")
        if version and version != resident.model.version:
            raise FailedPrecondition(
                f"model {quote(name)} is at version {resident.model.version}, not {quote(version)}; ask for it by"
                " name alone to follow its newest version",
                "model",
            )
        resident.used = time.monotonic()
        return resident

    def check_file(self, name: str) -> None:
        """Refuse a change that builds on the served version, if the folder may have a newer one."""
        if problem := self.problems.get(name):
            raise FailedPrecondition(f"the file of {quote(name)} is not the version being served: {problem}")

    def check_replaces(self, name: str, replaces: str | None) -> None:
        """Refuse a write unless the model is at this version, or, for "", there is none. None allows anything."""
        version = resident.model.version if (resident := self.residents.get(name)) else ""
        if replaces is None:
            return
        self.check_file(name)
        if version != replaces:
            found = f"is at version {version}" if version else "does not exist"
            expected = f"to be at {quote(replaces)}" if replaces else "not to exist"
            raise FailedPrecondition(f"model {quote(name)} {found}, and `replaces` needs it {expected}", "replaces")

    def install(self, name: str, model: Model, storage: str, is_update: bool = False) -> Resident:
        """Serve a model. Calls already running keep the version that they began with."""
        resident = self.residents[name] = Resident(name, model, storage)
        self.problems.pop(name, None)
        facts = {"model": name, "version": model.version, "storage": storage}
        log.log(logging.DEBUG if is_update else logging.INFO, "serving a model", extra=facts)
        return resident

    def remove(self, name: str, reason: str) -> None:
        self.problems.pop(name, None)
        if self.residents.pop(name, None):
            log.info("removed a model", extra={"model": name, "reason": reason})

    def expire(self, lease_seconds: float) -> None:
        for resident in list(self.residents.values()):
            if resident.storage == "temporary" and time.monotonic() - resident.used > lease_seconds:
                self.remove(resident.name, "its lease ran out")

    def _names_near(self, name: str) -> str:
        """A name's neighbours in alphabetical order. A fuzzy match would hold up the event loop for milliseconds."""
        names = sorted(self.residents, key=str.casefold)
        place = bisect.bisect(names, name[:MAX_NAME_BYTES].casefold(), key=str.casefold)
        first = max(0, min(place - _NAMES_SHOWN // 2, len(names) - _NAMES_SHOWN))
        shown = ", ".join(map(quote, names[first : first + _NAMES_SHOWN])) or "none"
        return f"{shown}, …" if len(names) > _NAMES_SHOWN else shown
