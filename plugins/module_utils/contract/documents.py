"""How a typed value is stored as a JSON document, and how one from an earlier release is brought up."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Generic, Optional, TypeVar

from .errors import WiretrainError
from .files import write_atomically
from .schema import Invalid, parse, validate

T = TypeVar("T", bound=Mapping[str, object])

# Changes, in place, a document of one format into the next. Its shape is that of an earlier release.
Migration = Callable[[Any], None]


@dataclass(frozen=True)
class Format(Generic[T]):
    """One kind of document. To change it, change its type and append a migration."""

    kind: type[T]
    migrations: tuple[Migration, ...] = ()  # The first leads from format 1 to 2.
    mode: int = 0o600

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def at(self, path: Path) -> "Document[T]":
        return Document(self, path)

    def encode(self, value: T) -> bytes:
        return json.dumps({"format": self.version, **value}, indent=1, sort_keys=True).encode() + b"\n"

    def decode(self, content: bytes, *, name: str) -> T:
        try:
            document = parse(dict, content)
            version = document.pop("format", None)
            if type(version) is not int or version < 1:
                raise Invalid("has no format number")
            if version > self.version:
                raise WiretrainError(
                    f"{name} has format {version}, from a newer wiretrain. Upgrade this one."
                )
            for migrate in self.migrations[version - 1 :]:
                migrate(document)
            return validate(self.kind, document)
        # A migration meets the document before it is validated, and fails as it reaches for a missing part.
        except (Invalid, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{name} is damaged: {error}.") from error


class Damaged(WiretrainError):
    """A document that no release could have written."""


@dataclass(frozen=True)
class Document(Generic[T]):
    """A file of a known format. Reading never rewrites it, as an older supervisor may still need it."""

    format: Format[T]
    path: Path

    def read(self) -> Optional[T]:
        """None if there is no such file."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return None
        return self.format.decode(content, name=str(self.path))

    def salvage(self, damage: Optional[list[str]] = None) -> Optional[T]:
        """For a document that can be made anew: None if it is damaged, which is then noted in `damage`."""
        try:
            return self.read()
        except Damaged as error:
            if damage is not None:
                damage.append(str(error))
            return None

    def require(self) -> T:
        if (value := self.read()) is None:
            raise WiretrainError(f"{self.path} is missing. Run the same command again.")
        return value

    def write(self, value: T) -> None:
        write_atomically(self.path, self.format.encode(value), mode=self.format.mode)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
