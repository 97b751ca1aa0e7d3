import os

from ckptmgr.storage import direct_io, local

CALLS = ("open", "scandir", "mkdir", "pwritev", "preadv", "fsync", "link", "replace", "unlink")


def intercept(monkeypatch, around):
    """Send the local back end's system calls through `around(name, call, *arguments)`."""

    class Os:
        def __getattr__(self, name):
            real = getattr(os, name)
            if name not in CALLS:
                return real
            return lambda *arguments: around(name, lambda: real(*arguments), *arguments)

    monkeypatch.setattr(local, "os", Os())
    monkeypatch.setattr(direct_io, "os", Os())
