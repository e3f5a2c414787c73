"""The records that the checked kernel, the native scan and Python share. Each is a row of int64 fields."""

from __future__ import annotations

import enum

MAX_AXES = 8  # of a loop or a view
# Each 16 bits of memory that nothing has written. It is a NaN in float16, bfloat16, float32 and float64.
POISON = 0x7FF5_7FF5_7FF5_7FF5


class State(enum.IntEnum):
    """Time is a count of accesses, so a stamp tells which program, and which element or iteration, made one."""

    CLOCK = 0
    LAUNCH_START = 1  # older stamps are left over from other launches
    SEGMENT_START = 2  # stamps from here on are the running program's own
    LOOP_START = 3
    IS_SYNCHRONISED = 4  # whether atomics may order programs, so that Python has to be asked
    ORDERED_FROM = 5  # Python's last answer: the stamps from here...
    ORDERED_UNTIL = 6  # ...to here come before the running segment
    SITE = 7
    HAS_WARPS = 8  # whether a program's threads can drift apart
    BARRIER = 9  # the time of the program's last barrier, or of its start
    EXCHANGE = 10  # that of the last op for which each thread needs what the others have loaded
    SITES = 11  # this and the following are addresses
    ADDRESSES = 12  # of each element; after those, the stamp that each element conflicts with
    VALUES = 13  # the bits that each element writes
    VERDICTS = 14
    ORIGINS = 15  # the site that each element's taint came from
    QUICK = 16  # for each site, a start and a size within which no element needs the scan
    STARTS = 17  # the clock at the start of each program
    SCAN = 18
    SCAN_ARGUMENTS = 19
    HANDLER = 20  # the Python function that takes events
    PYTHON = 21  # the native function that calls it
    PROGRAM = 22
    LANE = 23  # the number of the running iteration of a parallel loop
    ITERATION = 24  # its indices


STATE_SIZE = State.ITERATION + MAX_AXES


SiteField = enum.IntEnum("SiteField", "ELEMENTS ACTION SIZE TRAITS VIEWS VIEW_COUNT", start=0)


class Trait(enum.IntFlag):
    IN_LOOP = enum.auto()
    UPDATES = enum.auto()  # a write of something added to the element's old value
    NARROW_SCOPE = enum.auto()  # an atomic that is indivisible only within its program
    MAY_READ_POISON = enum.auto()
    NEEDS_WORD = enum.auto()  # its elements are so short that data would often look like poison
    SAMPLED = enum.auto()  # Python is shown its addresses first


class ViewField(enum.IntEnum):
    START = 0
    SPAN = 1
    RUN = 2  # bytes that are contiguous
    CELLS = 3  # the address of its shadow, or 0 if nothing writes it
    SHIFT = 4  # from bytes to cells
    IS_ON_CHIP = 5
    RANK = 6  # of the axes outside the run
    AXES = 7  # for each: its stride in bytes, its extent, and its stride in cells


VIEW_SIZE = ViewField.AXES + 3 * MAX_AXES


class Action(enum.IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2
    POLL = 3  # an atomic or volatile read


class Verdict(enum.IntEnum):
    """Bits."""

    ACTIVE = 1
    OUTSIDE = 2  # every active element starts as this, until a view claims it
    RACE = 4
    NO_BARRIER = 8
    UNWRITTEN = 16


# Why Python is called. `CheckedLaunch.on_taint` handles TAINT, and so on.
Event = enum.IntEnum("Event", "VERDICTS TAINT IS_ORDERED RESUME PAUSE ACQUIRE RELEASE PROMISE SAMPLE TABLE", start=0)

# An element's cell is two stamps: its last write, and a read or an atomic since. A stamp is a time, a lane, a site and
# a flag. Lanes that are a multiple of `LANES` apart pass for one.
CELL_BYTES = 16
SITE_SHIFT, LANE_SHIFT, CLOCK_SHIFT = 1, 16, 26
MAX_SITES, LANES = 1 << LANE_SHIFT - SITE_SHIFT, 1 << CLOCK_SHIFT - LANE_SHIFT
LATE = 1 << 62 - CLOCK_SHIFT  # half the time that a stamp can hold
