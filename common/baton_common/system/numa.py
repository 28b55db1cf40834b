"""The host's NUMA domains, and the system calls that keep a process and its memory on them.

Linux calls a domain a node, which here means something else. It keeps CPU affinity and memory policy for each thread,
and a new thread or child process inherits both. The policy also places the page cache: a file's page lives where the
thread that first read or wrote it wanted it, whoever maps it later.
"""

import ctypes
import errno
import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from baton_common.errors import SetupError

ROOT = Path("/")

# libc has no wrappers for these calls, and libnuma is often not installed.
_SYSCALLS = {
    "x86_64": {"set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"set_mempolicy": 237, "get_mempolicy": 236},
}
_MPOL_DEFAULT, _MPOL_PREFERRED, _MPOL_INTERLEAVE = 0, 1, 3
_MASK_BITS = 1024  # the most domains that a kernel can have


@dataclass(frozen=True)
class NumaDomain:
    number: int
    cpus: frozenset[int]  # only those that this process may use
    cores: int  # the physical cores of those CPUs
    free_bytes: int  # with the page cache, which gives way


def usable_domains() -> list[NumaDomain]:
    """The domains with a CPU that this process may use, in order. There are none on a system without NUMA."""
    allowed_memory = re.search(r"Mems_allowed_list:(.*)", _text(ROOT / "proc/self/status"))
    domains = []
    for folder in ROOT.glob("sys/devices/system/node/node[0-9]*"):
        number = int(folder.name.removeprefix("node"))
        if not (cpus := _parse_ranges(_text(folder / "cpulist")) & os.sched_getaffinity(0)):
            continue
        cores = {_text(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
        free_kb = re.findall(r" (?:MemFree|Active\(file\)|Inactive\(file\)): *(\d+)", _text(folder / "meminfo"))
        is_allowed = allowed_memory is None or number in _parse_ranges(allowed_memory[1])
        domains.append(NumaDomain(number, cpus, len(cores), 1024 * sum(map(int, free_kb)) if is_allowed else 0))
    return sorted(domains, key=lambda domain: domain.number)


def named_domains(flag: str) -> list[int]:
    """The numbers in a value of --numa. `auto` and `off` name none."""
    if flag in ("auto", "off"):
        return []
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", flag):
        raise SetupError(f"--numa is auto, off, or the numbers of NUMA domains, such as 0 or 0,1, not {flag!r}.")
    return [int(number) for number in flag.split(",")]


def require_domain(number: int) -> NumaDomain:
    domains = {domain.number: domain for domain in usable_domains()}
    if number not in domains:
        advice = f"choose among {', '.join(map(str, domains))}" if domains else "it shows none, so leave the flag out"
        raise SetupError(f"--numa names domain {number}, but this host has no such domain with a usable CPU; {advice}.")
    return domains[number]


def pin(domain: NumaDomain) -> None:
    """Moves all threads to the domain, and prefers its memory. If the system refuses, raises and changes nothing.

    Only this thread and its descendants get the policy. The others take memory where they run, which is now the same.
    """
    _set_policy(_MPOL_PREFERRED, [domain.number])
    try:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), domain.cpus)
    except OSError:
        _set_policy(_MPOL_DEFAULT, [])
        raise


def interleave(domains: Iterable[NumaDomain]) -> None:
    """Spreads the new pages of this thread and its descendants over the domains. Raises if the system refuses."""
    _set_policy(_MPOL_INTERLEAVE, [domain.number for domain in domains])


def policy_domains() -> list[int] | None:
    """The domains that this thread's memory policy names: none by default, and None if the system will not say."""
    mask = ctypes.create_string_buffer(_MASK_BITS // 8)
    try:
        _syscall("get_mempolicy", 0, ctypes.addressof(mask), _MASK_BITS + 1, 0, 0)
    except OSError:
        return None
    bits = int.from_bytes(mask.raw, "little")
    return [number for number in range(bits.bit_length()) if bits >> number & 1]


def _set_policy(mode: int, numbers: Iterable[int]) -> None:
    mask = ctypes.create_string_buffer(sum(1 << number for number in numbers).to_bytes(_MASK_BITS // 8, "little"))
    _syscall("set_mempolicy", mode, ctypes.addressof(mask), _MASK_BITS + 1)  # the kernel reads one bit fewer


def _syscall(name: str, *arguments: int) -> None:
    numbers = _SYSCALLS.get(platform.machine()) if sys.platform == "linux" else None
    if numbers is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (numbers[name], *arguments))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _parse_ranges(text: str) -> frozenset[int]:
    """Reads the kernel's list format, such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(number for first, last in ranges for number in range(int(first), int(last or first) + 1))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
