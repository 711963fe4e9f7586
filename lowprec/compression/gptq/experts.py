"""GPTQ for a layer's experts, each of which sees only the tokens that are routed to it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.nn.experts import STACKS
from lowprec.quant import Blocks
from lowprec.quant.gptq import gptq
from lowprec.quant.hessian import Hessian

# With fewer tokens than this for each input, GPTQ would fit those tokens at the cost of all others.
TOKENS_PER_INPUT = 2


def calibration_rows(own: Tensor, total: int, width: int) -> Tensor:
    """The numbers of an expert's `own` tokens, topped up if they are few with some spread over all `total`."""
    missing = min(TOKENS_PER_INPUT * width - len(own), total)
    return own if missing <= 0 else torch.cat([own, torch.arange(missing, device=own.device) * total // missing])


class RoutedInputs:
    """Keeps the tokens that a module of experts is given, and which experts each chose."""

    def __init__(self, module: Any) -> None:
        self._module, self._calls = module, list[tuple[Tensor, Tensor]]()
        self._hook = module.register_forward_pre_hook(self._keep)

    def _keep(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._calls.append((args[0], args[1]))

    @torch.no_grad()
    def rounded(self, formats: dict[str, str]) -> Iterator[tuple[str, Blocks]]:
        """Each of the module's stacks to which `formats` gives one."""
        self._hook.remove()
        tokens, choices = (torch.cat(parts) for parts in zip(*self._calls, strict=True))
        self._calls.clear()
        for stack, format in formats.items():
            matrices = []
            for expert, weight in enumerate(getattr(self._module, stack)):
                own = (choices == expert).any(1).nonzero().flatten()
                inputs = tokens[calibration_rows(own, len(tokens), weight.shape[1])]
                if stack != STACKS[0]:
                    gate, up = (inputs @ self._module.gate_up_proj[expert].T).chunk(2, dim=1)
                    inputs = self._module.act_fn(gate) * up
                # The top-up is the guard against few tokens here. A raised floor as well would only cost.
                matrices.append(gptq(weight, Hessian(inputs).total(), format).data)
            yield stack, Blocks(format, torch.cat(matrices))
