"""Recognising the errors that one MPS client can cause in all the others."""

import re

# CUDA's errors 46, 226, 700, 714 to 719, 805 to 809, 811 and 999, by their texts and their names,
# and those of its libraries. Running out of memory and failed assertions reach no neighbour.
_TEXTS = (
    r"MPS (server|client|control)|required to support device connections|CUDA Dynamic Parallelism"
    r"|an illegal (memory access|instruction) was encountered|unspecified launch failure"
    r"|device\(s\) is/are busy or unavailable|Invalid access of peer GPU memory"
    r"|(CUDA|cuda).*(illegal memory|misaligned address|hardware stack error|invalid program counter"
    r"|global/shared address space|[Ee]rror.{1,2}unknown)|[Ee]rror:? (code )?80[5-9]\b"
    r"|_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR\b)"
)
_NAMES = (
    r"CUDA_?ERROR_?(MPS|ILLEGAL|LAUNCH_?FAIL|MISALIGNED|HARDWARE_?STACK|INVALID_?PC|CONTAINED"
    r"|INVALID_?ADDRESS_?SPACE|DEVICES?_?UNAVAILABLE|CDP_?NOT|UNKNOWN)"
)
_SHARED_FAULT = re.compile(f"{_TEXTS}|(?i:{_NAMES})")


def shows_shared_fault(text: str) -> bool:
    """CUDA gives the same error to the client that caused a fault and to its neighbours."""
    return bool(_SHARED_FAULT.search(re.sub(r"(?m)^gpuselect: .*", "", text)))
