"""Choose, for each set of sizes, between our product with its epilogue and PyTorch's product followed by that."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from wavesmith.jit import recording
from wavesmith.provider import Provider
from wavesmith.pytorch import choices
from wavesmith.pytorch.launches import Unserved
from wavesmith.pytorch.sizes import evaluated, typical
from wavesmith.pytorch.tasks import Product, Task
from wavesmith.pytorch.templates import template_of
from wavesmith.runtime.devices import Gpu

_REMEMBERED = 1024
_PRODUCTS = ("matmul", "quantized_linear")


class Rivals:
    """It is called with the values of `symbols` as a tuple, and then with the buffers that the product reads."""

    def __init__(
        self,
        product: Product,
        symbols: Sequence[str],
        function_of: Callable[[list[Task]], Callable[..., Any]],
        provider: Provider,
        is_timed: bool,
    ) -> None:
        self._product, self._symbols, self._provider = product, symbols, provider
        self._is_timed = is_timed and isinstance(provider.device, Gpu)
        self._ours = function_of([product.fused])
        self._theirs = function_of([product.rival, *filter(None, [product.epilogue])])
        self._chosen: dict[Hashable, Callable[..., Any]] = {}
        self.choices: dict[str, choices.Choice] = {}  # by the sizes that each is for
        if product.epilogue:  # on another chip the rival may win, so a recording must hold its kernel too
            rest = template_of(product.epilogue, [])
            recording.also(partial(provider.build, rest.graph(typical, dict(rest.numbers), {})))

    @property
    def has_lost(self) -> bool:
        return bool(self.choices) and not any(choice.is_ours for choice in self.choices.values())

    def run(self, sizes: tuple[int, ...], *arguments: Any) -> Any:
        try:
            return (self._chosen.get(sizes) or self._choose(sizes, arguments))(sizes, *arguments)
        except Unserved:
            self._chosen.setdefault(sizes, self._theirs)  # or each call would try to time it again
            return self._theirs(sizes, *arguments)

    def _choose(self, sizes: tuple[int, ...], arguments: Sequence[Any]) -> Callable[..., Any]:
        chosen = self._ours
        if self._is_timed:
            template = template_of(self._product.fused, [])
            size = partial(evaluated, symbols=dict(zip(self._symbols, sizes, strict=True)))
            inputs = template.graph(size, dict(template.numbers), {}).inputs
            a, b = (inputs[name] for name in next(n for n in template.nodes if n.op in _PRODUCTS).sources[:2])
            if 0 not in (*a.shape, *b.shape) and math.prod(a.shape[:-1]) > self._product.step.untimed_rows:
                label = choices.product_sizes(a, b)
                work = template.spelled, label, [each.dtype for each in inputs.values()]
                rivals = (partial(each, sizes, *arguments) for each in (self._ours, self._theirs))
                if not (choice := choices.choose(work, self._provider.device, *rivals)):
                    return self._theirs
                self.choices[label] = choice
                chosen = self._ours if choice.is_ours else self._theirs
        if len(self._chosen) >= _REMEMBERED:
            self._chosen.clear()
        self._chosen[sizes] = chosen
        return chosen
