import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

from kvdepot import Client


@dataclass(frozen=True)
class Settings:
    """The settings of every engine's connector. docs/vllm.md describes each."""

    socket: str = ""
    tenant: str = ""
    token: str = field(default="", repr=False)
    token_file: str = ""
    model_name: str = ""
    revision: str = ""
    adapter_revisions: dict[str, str] = field(default_factory=dict)
    transfer_timeout: float = 10.0
    lookup_timeout: float = 0.5
    share_across_tp: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        names = [each.name for each in fields(cls)]
        for name, value in given.items():
            if name not in names:
                (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
                raise ValueError(f"kvdepot has no setting {name!r}; did you mean {nearest!r}?")
            kind = type(getattr(cls(), name))
            if type(value) is not kind and (type(value), kind) != (int, float):
                raise ValueError(
                    f"kvdepot's setting {name!r} is a {type(value).__name__}; make it a "
                    f"{kind.__name__}"
                )
        settings = cls(**given)
        for name in ("transfer_timeout", "lookup_timeout"):
            if not 0.001 <= getattr(settings, name) <= 600:
                raise ValueError(f"kvdepot's setting {name!r} must be from 0.001 to 600 seconds")
        if settings.token and settings.token_file:
            raise ValueError("kvdepot has both 'token' and 'token_file'; give one")
        return settings

    def client_factory(self) -> partial[Client]:
        """`Client`, with the arguments that these settings decide."""
        return partial(
            Client,
            socket=self.socket,
            tenant=self.tenant,
            token=Path(self.token_file).read_text().strip() if self.token_file else self.token,
            lookup_timeout=self.lookup_timeout,
        )
