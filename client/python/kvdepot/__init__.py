"""The client of kvdepot, a KV-cache offload daemon. docs/python.md is the manual.

Importing this does not import torch, so that a scheduler or a user of the stubs can do without it.
"""

from kvdepot._client import Addresses, Client, Namespace, Slots
from kvdepot._error import Error
from kvdepot._keys import keys_from_hashes, keys_from_tokens
from kvdepot._layout import AxisRole, EngineGroup, Heads, Layer
from kvdepot._results import DaemonInfo, Hit, Lookup, Operation, Outcome

__all__ = [
    "Addresses",
    "AxisRole",
    "Client",
    "DaemonInfo",
    "EngineGroup",
    "Error",
    "Heads",
    "Hit",
    "Layer",
    "Lookup",
    "Namespace",
    "Operation",
    "Outcome",
    "Slots",
    "keys_from_hashes",
    "keys_from_tokens",
]
