"""Each private attribute of torch that the package needs is used in one file."""

import ast

import pytest

from tests.helpers import REPO

PACKAGE = REPO / "ckptmgr"
HOMES = {
    "objects/internals.py": [
        "_parameters",
        "_buffers",
        "_modules",
        "_non_persistent_buffers_set",
        "_load_from_state_dict",
        "_load_state_dict_pre_hooks",
        "_metadata",
        "_version",
    ],
    "objects/settings/replay.py": ["_schedulers", "_milestones", "_last_lr", "_get_closed_form_lr"],
    "objects/fsdp.py": [
        "_is_fsdp_managed_module",
        "_fsdp_wrapped_module",
        "_flat_param",
        "_handle",
        "_state_dict_pre_hooks",
    ],
    "ranks/declared.py": ["_ddp_params_and_buffers_to_ignore", "_ignored_params"],
    "data/internals.py": ["_iterator", "_sampler_iter", "_get_iterator", "_num_yielded"],
    "distributed/coordinator.py": ["_get_process_group_store"],
    "schedule/signals.py": ["_set_worker_signal_handlers"],
    "devices.py": ["_host_emptyCache"],
}
READS_PICKLED_NAMES = {"serialization/resolving.py"}
# Where the same name is another library's attribute.
NAMESAKES = {"_iterator": {"integrations/lightning/loaders.py"}}


def names_in(path):
    """Yield each attribute of an object other than `self`, and each string."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "Registry"):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


@pytest.fixture(scope="module")
def used():
    return {str(path.relative_to(PACKAGE)): {*names_in(path)} for path in PACKAGE.rglob("*.py")}


@pytest.mark.slow
@pytest.mark.parametrize(("home", "name"), [(h, n) for h, names in HOMES.items() for n in names])
def test_a_private_attribute_is_used_in_one_file(used, home, name):
    users = {path for path in used if name in used[path]}
    assert users - READS_PICKLED_NAMES - NAMESAKES.get(name, set()) == {home}
