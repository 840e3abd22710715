"""The base class of the tables in a result."""

from typing import Any

from msgspec import Struct


class Record(Struct):
    """A struct whose fields can be read as attributes or, as in its JSON form, by key."""

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return name in self.keys()

    def keys(self) -> tuple[str, ...]:
        """Return the field names."""
        return self.__struct_fields__
