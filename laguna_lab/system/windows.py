"""The Win32 calls that Python's own modules do not offer. Only Windows can import this."""

import ctypes
import msvcrt
import os
import struct
import sys
from collections.abc import Iterator
from ctypes import POINTER, byref
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

assert sys.platform == "win32"

GENERIC_READ, OPEN_EXISTING = 0x80000000, 3
FILE_SHARE_READ, FILE_SHARE_WRITE, FILE_SHARE_DELETE = 1, 2, 4
FILE_FLAG_OVERLAPPED, FILE_FLAG_NO_BUFFERING = 0x40000000, 0x20000000
INVALID_HANDLE_VALUE = HANDLE(-1).value
ERROR_HANDLE_EOF, ERROR_IO_PENDING = 38, 997
STD_INPUT_HANDLE, STD_OUTPUT_HANDLE = -10, -11
MEM_RESET, PAGE_READWRITE = 0x80000, 4


class Overlapped(ctypes.Structure):
    """Win32's OVERLAPPED: where one read starts, and the event that is set when it ends."""

    _fields_ = (("status", LPVOID), ("count", LPVOID), ("offset", ctypes.c_uint64), ("event", HANDLE))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of kernel32. It releases the GIL while it runs."""
    return ctypes.WINFUNCTYPE(result, *arguments, use_last_error=True)((name, ctypes.windll.kernel32))


CloseHandle = _function("CloseHandle", BOOL, HANDLE)
CreateEvent = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
CreateFile = _function("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
GetConsoleMode = _function("GetConsoleMode", BOOL, HANDLE, POINTER(DWORD))
GetOverlappedResult = _function("GetOverlappedResult", BOOL, HANDLE, POINTER(Overlapped), POINTER(DWORD), BOOL)
GetStdHandle = _function("GetStdHandle", HANDLE, DWORD)
GetSystemCpuSetInformation = _function("GetSystemCpuSetInformation", BOOL, LPVOID, DWORD, POINTER(DWORD), HANDLE, DWORD)
ReadFile = _function("ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, POINTER(Overlapped))
SetEndOfFile = _function("SetEndOfFile", BOOL, HANDLE)
VirtualAlloc = _function("VirtualAlloc", LPVOID, LPVOID, ctypes.c_size_t, DWORD, DWORD)
VirtualUnlock = _function("VirtualUnlock", BOOL, LPVOID, ctypes.c_size_t)


def open_overlapped(path: Path, direct: bool) -> int:
    """A descriptor for `read_at`. Without FILE_FLAG_OVERLAPPED, Windows would run its reads one at a time.

    Others may write or delete the file meanwhile, as on POSIX. Python's `open` would forbid deleting it.
    """
    sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE
    flags = FILE_FLAG_OVERLAPPED | (FILE_FLAG_NO_BUFFERING if direct else 0)
    handle = CreateFile(os.fspath(path), GENERIC_READ, sharing, None, OPEN_EXISTING, flags, None)
    if handle == INVALID_HANDLE_VALUE:
        raise _last_error()
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def read_at(descriptor: int, buffer: np.ndarray, offset: int) -> int:
    """What preadv does: one read at an offset, which returns its number of bytes. That is 0 at the end of the file."""
    handle, count = msvcrt.get_osfhandle(descriptor), DWORD()
    target = (ctypes.c_char * buffer.nbytes).from_buffer(buffer.data)
    read = Overlapped(offset=offset, event=CreateEvent(None, True, False, None))
    if not read.event:
        raise _last_error()
    try:
        began = ReadFile(handle, target, len(target), None, read) or ctypes.get_last_error() == ERROR_IO_PENDING
        if began and GetOverlappedResult(handle, read, count, True):
            return count.value
        if ctypes.get_last_error() == ERROR_HANDLE_EOF:
            return 0
        raise _last_error()
    except KeyboardInterrupt:
        GetOverlappedResult(handle, read, count, True)  # the pending read still writes to `read` and the buffer
        raise
    finally:
        CloseHandle(read.event)


def set_size(file: BinaryIO, nbytes: int) -> None:
    """Extend a file without writing it. Python's `truncate` would write every zero."""
    descriptor = file.fileno()
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, nbytes, os.SEEK_SET)
    try:
        if not SetEndOfFile(msvcrt.get_osfhandle(descriptor)):
            raise _last_error()
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)


def discard_pages(pages: np.ndarray) -> None:
    """Take whole pages out of the working set, with no need to save them in the paging file."""
    VirtualAlloc(pages.ctypes.data, pages.nbytes, MEM_RESET, PAGE_READWRITE)
    VirtualUnlock(pages.ctypes.data, pages.nbytes)  # on pages that are not locked, this evicts them


def processors() -> Iterator[tuple[int, int, int, int]]:
    """For each logical processor: its group, its number in the group, its core's number, and its efficiency class."""
    size, start = DWORD(), 0
    GetSystemCpuSetInformation(None, 0, byref(size), None, 0)
    records = ctypes.create_string_buffer(size.value)
    if not GetSystemCpuSetInformation(records, size, byref(size), None, 0):
        raise _last_error()
    while start < size.value:
        length, kind, group, number, core, efficiency_class = struct.unpack_from("<II4xHBB2xB", records, start)
        if kind == 0:  # CpuSetInformation
            yield group, number, core, efficiency_class
        start += length


def is_console(standard_handle: int) -> bool:
    return bool(GetConsoleMode(GetStdHandle(standard_handle), DWORD()))


def _last_error() -> OSError:
    code = ctypes.get_last_error()
    return ctypes.WinError(code, ctypes.FormatError(code).rstrip("."))  # our messages add the full stop
