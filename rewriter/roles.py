"""What llama.cpp does with a tensor, from the allow-list in roles.toml."""

import re
import tomllib
from enum import Enum
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files


class Role(Enum):
    MATMUL = "matmul"
    EXPERTS = "experts"
    LOOKUP = "lookup"
    DOUBTFUL = "doubtful"
    PER_HEAD = "per_head"
    VIEWED = "viewed"
    BY_OFFSET = "by_offset"
    UNKNOWN = "unknown"


def role_of(name: str, tied: bool = False) -> Role:
    if tied and name == "token_embd.weight":
        return Role.MATMUL
    if any(fnmatchcase(name, pattern) for pattern in _table()[Role.BY_OFFSET]):
        return Role.BY_OFFSET
    return _roles().get(re.sub(r"(?:(?<=blk\.)|(?<=deepstack\.))[0-9]+(?=\.)", "0", name, count=1), Role.UNKNOWN)


@cache
def _roles() -> dict[str, Role]:
    return {name.replace(".N.", ".0.") + ".weight": role for role, names in _table().items() for name in names}


@cache
def _table() -> dict[Role, list[str]]:
    table = tomllib.loads(files("layoutc.rewriter").joinpath("roles.toml").read_text("utf-8"))
    return {Role(role): names.split() for role, names in table.items()}
