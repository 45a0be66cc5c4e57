"""Interleaved types that other programs write: ik_llama.cpp's, and those that llama.cpp retired."""

from layoutc.compiler.model import Layout

IK_LLAMA_TYPES = {212: "Q4_K_R4", 213: "Q5_K_R4", 214: "Q6_K_R4"}
RETIRED_TYPES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
IK_LLAMA_ROWS = 8  # its kernels take two tiles at a time

# Values of general.file_type. ik_llama.cpp does not keep the S and M mixes apart, so a rescue says M.
IK_LLAMA_FILE_TYPES = {14: 214, 15: 214, 16: 216, 17: 216, 18: 218}
STANDARD_FILE_TYPES = {214: 15, 216: 17, 218: 18, 33: 2, 34: 2, 35: 2}


def foreign_layout(type_id: int) -> Layout | None:
    """The built-in interleave that other programs know by this type id."""
    from layoutc.compiler.language.builtin import builtin_layouts

    if type_id not in IK_LLAMA_TYPES | RETIRED_TYPES:
        return None
    return next(layout for layout in builtin_layouts().values() if layout.type_id == type_id)


def describe_foreign(type_id: int) -> str:
    if type_id in IK_LLAMA_TYPES:
        return f"type {type_id}, ik_llama.cpp's {IK_LLAMA_TYPES[type_id]}"
    return f"type {type_id}, {RETIRED_TYPES[type_id]}, which llama.cpp has retired"
