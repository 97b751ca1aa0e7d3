"""Tells whether the script now builds another value where training has changed an attribute."""

import time
from fractions import Fraction

from ckptmgr.objects.kinds import are_same_constants
from ckptmgr.objects.metadata import Extra
from ckptmgr.objects.settings.base import Change
from ckptmgr.objects.settings.values import are_same

_RECENT_S = 3600
_MOST_TYPED_DIGITS = 8
_LARGEST_TYPED_DIVISOR = 10_000


def changed_setting(extra: Extra, now: Extra) -> Change | None:
    """Compare what the script built for a saved extra with what it has built `now`."""
    if "built" not in extra or "built" not in now:
        return None
    old = extra["built"]
    new = now["built"]
    # In the second case the script has merely done by itself what the saved run had done.
    if are_same(old, new) or are_same_constants(new, extra.get("value")):
        return None
    is_fresh = "overruled" not in extra or not are_same(extra["overruled"], new)
    if _is_drawn(old) and _is_drawn(new):  # nobody has meant that, so it needs no warning either
        is_fresh = False
    return Change(old, new, is_recorded=True, is_fresh=is_fresh)


def is_a_time(value: object) -> bool:
    """Tell whether a number is a clock's recent reading. Each launch builds a timer anew."""
    if not isinstance(value, int | float):
        return False
    now = time.time()
    spans = [(now - _RECENT_S, now), ((now - _RECENT_S) * 1e9, now * 1e9)]
    if isinstance(value, float):
        uptime = time.monotonic()
        spans.append((max(uptime - _RECENT_S, uptime / 2), uptime))
    return any(start < value <= end for start, end in spans)


def _is_drawn(value: object) -> bool:
    """Tell whether a value looks like a random draw, as an environment's first state does."""
    if isinstance(value, tuple):
        return any(map(_is_drawn, value))
    if not isinstance(value, float) or are_same(value, float(f"{value:.{_MOST_TYPED_DIGITS}g}")):
        return False
    nearest = Fraction(value).limit_denominator(_LARGEST_TYPED_DIVISOR)
    return abs(nearest - value) > abs(value) * 1e-14  # 1 / 0.07 and 0.1 * 3 are no draws
