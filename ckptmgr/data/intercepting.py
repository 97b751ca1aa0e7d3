"""Takes over `iter` for one object, which stays the same in every other way.

Python looks `__iter__` up on the class, so the object is given a subclass of its own class. It
still reports its own class, and a copy or a pickle of it is not intercepted.
"""

import types
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Protocol

OwnIter = Callable[[], Any]
"""The object's own `__iter__`."""

_ATTRIBUTE = "_ckptmgr_interceptors"


class Interceptor(Protocol):
    """Belongs to its object, and so must refer to that only weakly."""

    def iterate(self, own_iter: OwnIter) -> Iterator[Any]:
        """Stand for `__iter__`."""


class _Interceptors:
    __slots__ = ("by_class", "target")

    def __init__(self, target: object) -> None:
        self.target = weakref.ref(target)
        self.by_class: dict[type, Interceptor] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def own_class(target: object) -> type:
    """Return the class that an object was built as."""
    kind: type = vars(type(target)).get("_own_class", type(target))
    return kind


def interceptor_of(target: object, base: type) -> Interceptor | None:
    """Return what `intercept` has been given for an object."""
    interceptors = _interceptors_of(target)
    return None if interceptors is None else interceptors.by_class.get(base)


def intercept(target: object, base: type, interceptor: Interceptor) -> None:
    """Call `interceptor` in place of the `__iter__` of one of an object's classes."""
    interceptors = _interceptors_of(target) or _Interceptors(target)
    interceptors.by_class[base] = interceptor
    vars(target)[_ATTRIBUTE] = interceptors
    if not issubclass(type(target), _intercepted(base)):
        set_class = vars(object)["__class__"].__set__  # past any `__setattr__` or property
        kind: type = type(target)
        set_class(target, _with_intercepted(kind, base))


def _interceptors_of(target: object) -> _Interceptors | None:
    interceptors: _Interceptors | None = vars(target).get(_ATTRIBUTE)
    if interceptors is None or interceptors.target() is not target:  # as in a shallow copy
        return None
    return interceptors


@cache
def _with_intercepted(kind: type, base: type) -> type:
    if kind is base:
        return _intercepted(base)
    return _subclass((kind, _intercepted(base)), {})


@cache
def _intercepted(base: type) -> type:
    def __iter__(self: object) -> Iterator[Any]:
        own_iter = partial(super(subclass, self).__iter__)
        interceptor = interceptor_of(self, base)
        return own_iter() if interceptor is None else interceptor.iterate(own_iter)

    subclass: Any = _subclass((base,), {"__iter__": __iter__})
    return subclass  # type: ignore[no-any-return]


def _subclass(bases: tuple[type, ...], methods: dict[str, object]) -> type:
    own = vars(bases[0]).get("_own_class", bases[0])

    def __reduce_ex__(self: object, protocol: int) -> object:
        return own.__reduce_ex__(self, 1)  # later protocols would look past `__class__`

    namespace = {
        "__module__": own.__module__,
        "__slots__": (),
        "__reduce_ex__": __reduce_ex__,
        "_own_class": own,
        **methods,
    }
    if not any("__class__" in vars(each) for each in own.__mro__[:-1]):
        namespace["__class__"] = property(lambda self: own)
    return types.new_class(own.__name__, bases, exec_body=lambda body: body.update(namespace))
