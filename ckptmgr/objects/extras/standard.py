"""The times and numbers of Python's own library, as plain data."""

from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple


class Form(NamedTuple):
    """How one class's values become plain data, and how they come back."""

    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


FORMS: dict[type, Form] = {
    date: Form(date.isoformat, date.fromisoformat),
    datetime: Form(datetime.isoformat, datetime.fromisoformat),
    timedelta: Form(
        lambda span: (span.days, span.seconds, span.microseconds), lambda parts: timedelta(*parts)
    ),
    Decimal: Form(str, Decimal),
    Fraction: Form(Fraction.as_integer_ratio, lambda parts: Fraction(*parts)),
    range: Form(lambda span: (span.start, span.stop, span.step), lambda parts: range(*parts)),
}
FORMS_BY_NAME = {kind.__name__: form for kind, form in FORMS.items()}
