"""A shard's measurements in little memory, since a model may have 300,000 weights."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter

from qconvert.backends.base import ErrorSums
from qconvert.runtime.measure.errors_against_source import Measurement

_SUMS = struct.Struct("<q5d2q")  # the fields of `ErrorSums`
_NO_SUMS = bytes(_SUMS.size)
sums_of = attrgetter(*[each.name for each in fields(ErrorSums)])  # `astuple` would copy each, slowly
_all_but_errors = attrgetter(*[each.name for each in fields(Measurement) if each.name != "errors"])
_NOTHING_ELSE = _all_but_errors(Measurement())


@dataclass
class PackedMeasurements:
    """Measurements in order. Nearly all hold only sums of errors, and those take 64 bytes each."""

    sums: bytearray = field(default_factory=bytearray)
    others: dict[int, Measurement] = field(default_factory=dict)  # by their place

    def extend(self, measurements: Iterable[Measurement]) -> None:
        for measurement in measurements:
            if measurement.errors and _all_but_errors(measurement) == _NOTHING_ELSE:
                self.sums += _SUMS.pack(*sums_of(measurement.errors))
            else:
                self.others[len(self.sums) // _SUMS.size] = measurement
                self.sums += _NO_SUMS

    def __iter__(self) -> Iterator[Measurement]:
        for place, sums in enumerate(_SUMS.iter_unpack(self.sums)):
            yield self.others.get(place) or Measurement(ErrorSums(*sums))
