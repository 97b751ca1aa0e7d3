"""Optimizers, restored exactly: `load_state_dict` alone goes by position and casts the state."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckptmgr.state.holder import About, Holder, Misfit, check_stock_class, listing, own_copy
from ckptmgr.state.plain import map_tensors, revive

_SHAPED_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
# torch's optimizers supply these when a file is older than the option.
_LATER_OPTIONS = {"foreach", "fused", "maximize", "capturable", "differentiable"}
_LATER_OPTIONS |= {"decoupled_weight_decay"}


class OptimizerHolder(Holder):
    """A `torch.optim.Optimizer`."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, names: Callable[[], Mapping[int, str]]
    ) -> None:
        """`names` returns the name of each registered parameter, by its id."""
        self._optimizer, self._names = optimizer, names

    def capture(self) -> Any:
        return self._optimizer.state_dict()

    def describe(self) -> dict[str, Any]:
        names, groups = self._names(), [group["params"] for group in self._optimizer.param_groups]
        return {
            "class": type(self._optimizer).__name__,
            "names": [[names.get(id(parameter)) for parameter in group] for group in groups],
            "dtypes": [[parameter.dtype for parameter in group] for group in groups],
        }

    def live_state(self) -> list[Any]:
        """Return each parameter's state, without running the hooks of `state_dict`."""
        return list(self._optimizer.state.values())

    def trained(self) -> list[torch.Tensor]:
        """Return the parameters that it changes."""
        groups = self._optimizer.param_groups
        return [tensor for group in groups for tensor in group["params"] if tensor.requires_grad]

    def bytes_to_come(self) -> int:
        """Estimate the state that its first step will allocate."""
        if self._optimizer.state:
            return 0
        options = self._optimizer.defaults
        copies = 2 * ("betas" in options) + sum(
            bool(options.get(k)) for k in ("momentum", "amsgrad")
        )
        lazy = torch.nn.parameter.is_lazy
        return copies * sum(tensor.nbytes for tensor in self.trained() if not lazy(tensor))

    def settings(self) -> dict[str, Any]:
        return {
            f"param_groups[{index}].{key}": value
            for index, group in enumerate(self._optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }

    def prepare(self, saved: Any, about: About) -> Callable[[], object]:
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise Misfit("expected an optimizer's 'state' and 'param_groups'")
        live_groups, here = self._optimizer.param_groups, self.describe()
        if len(saved["param_groups"]) != len(live_groups):
            raise Misfit(
                f"the file has {len(saved['param_groups'])} parameter groups, and the optimizer "
                f"has {len(live_groups)}"
            )
        groups = own_copy(saved["param_groups"], [], live_groups)
        saved = revive({**saved, "param_groups": groups}, about.get("types", []))
        exact: list[tuple[torch.Tensor, Any]] = []
        for index, (group, live) in enumerate(zip(saved["param_groups"], live_groups, strict=True)):
            self._check_kind(group, about.get("class"))
            order = _order(index, group, about.get("names"), here["names"][index])
            group["params"] = [group["params"][position] for position in order]
            if "param_names" in group:
                group["param_names"] = [group["param_names"][position] for position in order]
            for position, key, parameter in zip(
                order, group["params"], live["params"], strict=True
            ):
                state = saved["state"].get(key)
                _check_shapes(state, parameter, f"parameter {position} of group {index}")
                # If the model's dtype was changed, its state should follow it as torch has it.
                if state and (not about or about["dtypes"][index][position] == parameter.dtype):
                    exact.append((parameter, state))

        def load() -> None:
            self._optimizer.load_state_dict(saved)
            for parameter, state in exact:
                _undo_casts(self._optimizer.state[parameter], state)

        return load

    def _check_kind(self, group: Mapping[str, Any], saved_class: str | None) -> None:
        name = type(self._optimizer).__name__
        lacking = sorted(self._optimizer.defaults.keys() - group.keys() - _LATER_OPTIONS)
        if lacking and saved_class != name:
            raise Misfit(
                f"it was saved by {saved_class or 'another optimizer'}, and lacks "
                f"{listing(lacking)}, which {name} needs"
            )
        check_stock_class(torch.optim, name, saved_class)


def _order(
    index: int, group: Mapping[str, Any], all_names: Any, live: list[str | None]
) -> list[int]:
    """Return, for each live parameter of a group, its position in the saved group."""
    if len(group["params"]) != len(live):
        raise Misfit(
            f"parameter group {index} has {len(group['params'])} parameters in the file and "
            f"{len(live)} here"
        )
    saved = all_names[index] if all_names else [None]
    if None in saved or None in live or saved == live:
        return list(range(len(live)))
    positions = {name: position for position, name in enumerate(saved)}
    if strangers := [name for name in live if name not in positions]:
        raise Misfit(
            f"parameter group {index} holds {listing(strangers)} here, but not in the file"
        )
    return [positions[name] for name in live]


def _check_shapes(state: Any, parameter: torch.Tensor, label: str) -> None:
    if not isinstance(state, Mapping) or torch.nn.parameter.is_lazy(parameter):
        return
    for key in _SHAPED_LIKE_PARAMETER:
        value = state.get(key)
        # Low-rank and factored optimizers reuse these keys, beside others that mark them.
        if isinstance(value, torch.Tensor) and value.shape != parameter.shape:
            if state.keys() <= {*_SHAPED_LIKE_PARAMETER, "step", "max_exp_avg_sq"}:
                raise Misfit(
                    f"{label} is {tuple(parameter.shape)}, and its {key} in the file is "
                    f"{tuple(value.shape)}"
                )
            return


def _undo_casts(loaded: Any, saved: Any) -> None:
    """Put back what torch cast to the parameter's dtype: fp32 master state, integers, strings."""

    def recast(value: torch.Tensor, current: Any) -> torch.Tensor:
        return value.to(current.device) if isinstance(current, torch.Tensor) else value

    if not isinstance(loaded, dict) or not isinstance(saved, dict):
        return
    for key, value in saved.items():
        current = loaded.get(key)
        if isinstance(value, torch.Tensor):
            # `step` is torch's to place: fused and capturable optimizers want it as they cast it.
            if key != "step" and isinstance(current, torch.Tensor) and current.dtype != value.dtype:
                loaded[key] = recast(value, current)
        elif type(current) is type(value):
            loaded[key] = map_tensors(value, current, recast)
