"""What `inspect` and `diff` say of where a file came from."""

import shlex
from collections.abc import Mapping

from ckptmgr.archive.metadata import Launch, Metadata, Origin, WeightsSource
from ckptmgr.provenance import sources_of
from ckptmgr.secrets import MASK


def provenance_of(metadata: Metadata | None, header: Mapping[str, str]) -> dict[str, str]:
    """Return the `commit`, `command`, `parent` and `sources` that a file records, as text."""
    facts = {}
    if metadata and metadata.launch:
        facts["commit"] = _commit(metadata.launch)
        facts["command"] = " ".join(map(_quoted, metadata.launch.command))
    if metadata and metadata.origin:
        facts["parent"] = _parent(metadata.origin)
    if metadata is None or metadata.number is None:
        facts["sources"] = "; ".join(map(_source, sources_of(metadata, header)))
    return {name: text for name, text in facts.items() if text}


def _commit(launch: Launch) -> str:
    if launch.commit and launch.dirty:
        return f"{launch.commit} (dirty)"
    return launch.commit or ""


def _quoted(word: str) -> str:
    """Return a word as a shell needs it. A mask is no reason for quotes."""
    unmasked = word.replace(MASK, "x")
    return word if shlex.quote(unmasked) == unmasked else shlex.quote(word)


def _parent(origin: Origin) -> str:
    details = ["warm start" if origin.weights_only else "fork"]
    if origin.number is not None:
        details.append(f"N={origin.number}")
    if origin.write_id:
        details.append(f"write id {origin.write_id}")
    return f"{origin.path or origin.location} ({', '.join(details)})"


def _source(source: WeightsSource) -> str:
    text = f"N={source.number}, write id {source.write_id}"
    return f"{text}, commit {source.commit}" if source.commit else text
